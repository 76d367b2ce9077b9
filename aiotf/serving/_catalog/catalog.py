"""The models of one app by name, and following the config file that lists them."""

import logging
import threading
from collections.abc import Awaitable, Callable, Container, Mapping
from typing import Any

import anyio
import anyio.to_thread

from aiotf import Error, Model
from aiotf._formats.json_tensors import brief
from aiotf.errors import ClosedError, NotFoundError, OverloadedError, UnavailableError
from aiotf.serving._catalog.config import ModelConfig
from aiotf.serving._catalog.config_files import ConfigFile
from aiotf.serving._catalog.folders import Snapshot, look_on_thread
from aiotf.serving._catalog.served import Served, ServedFolder, ServedModel
from aiotf.serving._catalog.versions import Loader
from aiotf.serving._metrics import Metrics

logger = logging.getLogger("aiotf.serving")

_WAIT_POLL_SECONDS = 1.0

# Each model's name -> the files of the versions that serve.
Serving = Mapping[str, list[Snapshot]]


class Catalog:
    is_draining = False  # set when the process has been told to end
    waits_for_models = False  # whether `load` waits if no model at all is there
    # Models whose new config is loading. They are not polled, since the new config would undo a switch of version.
    _changing: Container[str] = ()

    def __init__(self, sources: Mapping[str, Model | ModelConfig], settings: Mapping[str, Any]) -> None:
        self.metrics = Metrics(self._highest_versions)
        self._settings = settings
        self._loader = Loader(self.metrics)
        # Replaced, never changed, since other threads read it.
        self.models: Mapping[str, Served] = {
            name: ServedModel(name, source, settings, self._loader)
            if isinstance(source, Model)
            else ServedFolder(name, source, settings, self._loader)
            for name, source in sources.items()
        }

    def find(self, name: str) -> Served:
        try:
            return self.models[name]
        except KeyError:
            raise NotFoundError(f"There is no model {brief(name)}. The models are {list(self.models)}.") from None

    async def load(self) -> None:
        """Load every model. Where `_may_start_without` allows, one whose files are not there is left to the polls."""
        absences: list[Error] = []
        for served in self.models.values():
            try:
                await served.load()
            except (NotFoundError, UnavailableError) as error:
                if not isinstance(served, ServedFolder) or served.inherited or not self._may_start_without():
                    raise
                served.absence = error.with_traceback(None)
                absences.append(error)
        if absences and not self._serves_any() and not self.waits_for_models:
            raise absences[0]
        for served in self.models.values():
            if served.absence:
                logger.warning("%r will be served when it comes. %s", served.name, served.absence)
            elif isinstance(served, ServedFolder) and (problem := _unmet(served, None)):
                logger.warning("%s", problem)
        while absences and not self._serves_any():
            await anyio.sleep(_WAIT_POLL_SECONDS)
            await self.poll()
        await self._loader.close_unheld()

    async def require_available(self) -> None:
        """For a readiness probe. A model that has yet to come must not keep traffic from the others."""
        if self._loader.closed:
            raise ClosedError("The app is closed.")
        if self.is_draining:
            raise UnavailableError("The server is shutting down.")
        for served in self.models.values():
            if not served.absence:
                await served.require_available()

    def serving(self) -> Serving:
        """For any thread."""
        return {
            name: [version.snapshot for version in served.versions().values() if version.snapshot]
            for name, served in self.models.items()
        }

    def inherit(self, serving: Serving) -> None:
        """Make `load` load just the versions that another process reported with `serving`, or fail."""
        for name, served in self.models.items():
            if isinstance(served, ServedFolder):
                served.inherited = serving.get(name, [])

    async def poll(self) -> None:
        """Polls may overlap. A later one passes over whatever an earlier one is still loading."""
        async with anyio.create_task_group() as group:
            group.start_soon(self.poll_folders)
            group.start_soon(self.poll_file)

    async def poll_folders(self) -> None:
        async with anyio.create_task_group() as group:
            for name, served in self.models.items():
                if name not in self._changing:
                    group.start_soon(self._follow, served.follow)

    async def poll_file(self) -> None:
        """Only a `FileCatalog` has one."""

    async def aclose(self) -> None:
        for served in self.models.values():
            if isinstance(served, ServedFolder):
                served.drop()
        await self._loader.aclose()

    def _may_start_without(self) -> bool:
        """Whether a model may be absent at the start. A path in a program is more likely misspelt than late."""
        return self.waits_for_models

    def _serves_any(self) -> bool:
        return any(served.versions() for served in self.models.values())

    async def _follow(self, follow: Callable[[], Awaitable[None]]) -> None:
        try:
            await follow()
            await self._loader.close_unheld()
        except Exception:
            logger.exception("A look for new versions failed. The next will be made as usual.")

    def _highest_versions(self) -> dict[str, int]:
        return {name: max(versions) for name, served in self.models.items() if (versions := served.versions())}


class FileCatalog(Catalog):
    """The models of a config file. A change is applied whole, once all that it needs has loaded, or not at all."""

    def __init__(self, file: ConfigFile, settings: Mapping[str, Any]) -> None:
        super().__init__(file.models(), settings)
        file.warn_of_request_logging()
        self.applied = file
        # A look is what one poll found: the file's text and the versions that it asks for, or an error's message.
        self._last_look: object = None
        self._refused: object = None
        self._applying = threading.Lock()  # only ever tried, so that overlapping polls pass by

    async def poll_file(self) -> None:
        await self._follow(self._follow_file)

    def _may_start_without(self) -> bool:
        return True

    async def _follow_file(self) -> None:
        if self._loader.closed or not self._applying.acquire(blocking=False):
            return
        try:
            try:
                file = await anyio.to_thread.run_sync(ConfigFile.read, self.applied.path)
                if file == self.applied:
                    self._last_look = self._refused = None
                    return
                configs = await anyio.to_thread.run_sync(file.models)
                changed = {
                    name: ServedFolder(name, config, self._settings, self._loader, self.models.get(name))
                    for name, config in configs.items()
                    if config != self._config_of(name)
                }
                # A file that names a version before it is copied is thus tried again when the copy has settled.
                snapshots = [await look_on_thread(new.base, new.look) for new in changed.values()]
            except Error as error:
                if self._is_due(str(error)):
                    self._refuse(error)
                return
            if self._is_due((file, snapshots)):
                await self._apply(file, list(configs), changed)
        finally:
            self._applying.release()

    def _is_due(self, look: object) -> bool:
        """Whether to act on a look: it equals the last one, so the file is not half written, and was not refused."""
        before, self._last_look = self._last_look, look
        return look == before and look != self._refused

    async def _apply(self, file: ConfigFile, names: list[str], changed: Mapping[str, ServedFolder]) -> None:
        before, self._changing = self.models, changed
        try:
            for name, served in changed.items():
                try:
                    await served.load()
                except NotFoundError as error:
                    if name not in before or not before[name].absence:
                        raise
                    served.absence = error.with_traceback(None)  # It was awaited before the change, and still is.
                    continue
                if problem := _unmet(served, self._config_of(name)):
                    raise NotFoundError(problem)
            if not self._loader.closed:
                self.models = {name: changed.get(name) or before[name] for name in names}
                self.applied = file
                logger.info("Applied %s. The models are %s.", file.path, names)
                file.warn_of_request_logging()
        except Error as error:
            if not served.is_passing(error):
                self._refuse(error)
            elif not isinstance(error, (ClosedError, OverloadedError)):
                logger.warning("The changed config will be tried again. %s", error)
        finally:
            self._changing = ()
            for other in *before.values(), *changed.values():
                if isinstance(other, ServedFolder) and self.models.get(other.name) is not other:
                    other.drop()

    def _refuse(self, error: Error) -> None:
        self._refused = self._last_look
        logger.error("The changed config is not applied, and the models stay as they are. %s", error)

    def _config_of(self, name: str) -> ModelConfig | None:
        served = self.models.get(name)
        return served.config if isinstance(served, ServedFolder) else None


def _unmet(served: ServedFolder, earlier: ModelConfig | None) -> str | None:
    """Says which version or label does not serve, of those that the earlier config did not ask for."""
    config, serving = served.config, served.versions()
    for number in sorted(config.versions or ()):
        if number not in serving and not (earlier and number in (earlier.versions or ())):
            return f"Version {number} of {served.name!r} is not in {config.path}, or does not load."
    for label, number in config.labels.items():
        if number not in serving and not (earlier and earlier.labels.get(label) == number):
            return f"The label {label!r} of {served.name!r} is for version {number}, but only {list(serving)} serve."
    return None
