"""One served name: which versions answer to it, and following them in their folder."""

import copy
import logging
import threading
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import anyio

from aiotf import Error, Model
from aiotf._formats.json_tensors import brief
from aiotf._loading.urls import Url, require_location
from aiotf._model.lookup import require_open
from aiotf.errors import (
    ClosedError,
    FailedPreconditionError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    UnavailableError,
)
from aiotf.serving._catalog.config import ModelConfig, opener
from aiotf.serving._catalog.folders import Snapshot, list_versions, look_on_thread, take_snapshot
from aiotf.serving._catalog.versions import Loader, ServedVersion

logger = logging.getLogger("aiotf.serving")

_LOAD_POLL_SECONDS = 0.01


class Served:
    """What a request sees of a model."""

    # Why the app started without this model. While it is set, polls look for the model and requests do not.
    absence: Error | None = None

    def __init__(self, name: str, labels: Mapping[str, int], settings: Mapping[str, Any], loader: Loader) -> None:
        self.name = name
        self.timeout: float = settings["timeout"]
        self._labels = labels
        self._max_pending: float = settings["max_pending"]
        self._loader = loader
        self._pending = loader.pending

    def versions(self) -> Mapping[int, ServedVersion]:
        """The versions that serve, highest first. There are none until `load` has succeeded."""
        raise NotImplementedError

    async def load(self) -> None:
        """Return once a version serves, or raise the reason why none can."""
        raise NotImplementedError

    async def follow(self) -> None:
        """Look for changes, and act on those that have settled."""

    async def require_available(self) -> None:
        try:
            await self.load()
        except Error as error:
            raise UnavailableError(f"The model {self.name!r} is not available. {error}") from None

    def choose(self, number: int | None, label: str | None) -> ServedVersion:
        versions = self.versions()
        if label is not None:
            if label not in self._labels:
                known = sorted(self._labels)
                raise NotFoundError(f"The model {self.name!r} has no label {brief(label)}. Its labels are {known}.")
            number = self._labels[label]
        if number is None:
            return next(iter(versions.values()))
        if number not in versions:
            raise NotFoundError(
                f"The model {self.name!r} serves version {' and '.join(map(str, versions))}, not {number}."
            )
        return versions[number]

    def admit(self, number: int | None, label: str | None) -> ServedVersion:
        """Keeps the version open for one request, until `release`."""
        version = self.choose(number, label)
        if self._pending[self.name] >= self._max_pending:
            raise OverloadedError(
                f"The model {self.name!r} has {self._pending[self.name]} requests pending. Try again."
            )
        self._pending[self.name] += 1
        version.holders += 1
        return version

    def release(self, version: ServedVersion) -> None:
        self._pending[self.name] -= 1
        version.holders -= 1


class ServedModel(Served):
    """A `Model` that was given loaded. It stays the caller's to reload and close."""

    def __init__(self, name: str, model: Model, settings: Mapping[str, Any], loader: Loader) -> None:
        super().__init__(name, {}, settings, loader)
        self._model = model
        loader.metrics.watch(name, model)

    def versions(self) -> Mapping[int, ServedVersion]:
        version = ServedVersion(self._model)
        return {} if self._loader.closed else {version.number: version}

    async def load(self) -> None:
        if self._loader.closed:
            raise ClosedError("The app is closed.")
        require_open(self._model)


class ServedFolder(Served):
    """The versions in a folder that a `ModelConfig` asks for. `earlier` serves its name until it has loaded."""

    def __init__(
        self, name: str, config: ModelConfig, settings: Mapping[str, Any], loader: Loader, earlier: Served | None = None
    ) -> None:
        settings = {**settings, **config.settings}
        super().__init__(name, config.labels, settings, loader)
        self.config = config
        self.base = require_location("path", config.path)
        self._is_in_outage = False
        self._load_options = {key: value for key, value in settings.items() if key not in ("timeout", "max_pending")}
        self.inherited: list[Snapshot] = []  # the versions to start with, in a worker that replaces another
        self._earlier = earlier
        self._versions: dict[int, ServedVersion] = {}  # replaced, never changed, since other threads read it
        self._broken: dict[Path, Snapshot] = {}
        self._last_look: list[Snapshot] = []
        self._is_loaded = self._dropped = False
        # Held while versions load. It is only ever tried, never waited on, so tasks of any loop may share it.
        self._updating = threading.Lock()

    def versions(self) -> Mapping[int, ServedVersion]:
        return self._versions if self._is_loaded else {}

    async def load(self) -> None:
        """Of several callers, one loads and the others wait."""
        while not self._is_loaded:
            if self._dropped:
                raise ClosedError("It is served no longer.")
            if self.absence:
                raise copy.copy(self.absence)
            if self._updating.acquire(blocking=False):
                try:
                    await (self._load_inherited() if self.inherited else self._load_first_versions())
                finally:
                    self._updating.release()
            else:
                await anyio.sleep(_LOAD_POLL_SECONDS)

    async def follow(self) -> None:
        """A version loads once two looks in a row find its files the same, since a copy may be under way."""
        if not (self._is_loaded or self.absence) or self._dropped or not self._updating.acquire(blocking=False):
            return
        try:
            before, self._last_look = self._last_look, await look_on_thread(self.base, self.look)
            if self._is_loaded:
                await self._switch(before, self._last_look)
            elif before and before == self._last_look:
                await self._load_absent()
            self._is_in_outage = False
        except (ClosedError, OverloadedError):
            pass
        except Error as error:  # The store cannot be read. Whatever serves goes on.
            if not self._is_in_outage:
                logger.warning("Cannot look for new versions of %r, and will keep trying. %s", self.name, error)
            self._is_in_outage = True
        finally:
            self._updating.release()

    def drop(self) -> None:
        """Let go of every version. Requests that hold one go on."""
        self._is_loaded, self._dropped = False, True
        self._serve({})

    def look(self, passed_over: Container[Path] = ()) -> list[Snapshot]:
        """The versions that should serve, highest first. A broken one yields its place. This blocks."""
        wanted: list[Snapshot] = []
        for number, path in list_versions(self.base).items():
            if len(wanted) == self.config.latest:
                break
            if path not in passed_over and (self.config.versions is None or number in self.config.versions):
                snapshot = take_snapshot(number, path)
                if number in self._versions or snapshot != self._broken.get(path):
                    wanted.append(snapshot)
        return wanted

    def is_passing(self, error: Error) -> bool:
        """Whether a failure to load is no fault of a version's files, so that the next poll should try them again."""
        of_the_store = isinstance(self.base, Url) and isinstance(error, (UnavailableError, PermissionDeniedError))
        return of_the_store or isinstance(error, (ClosedError, OverloadedError))

    async def _switch(self, before: list[Snapshot], wanted: list[Snapshot]) -> None:
        for snapshot in wanted:
            if snapshot in before and not self._is_tried(snapshot):
                if error := await self._try_to_add(snapshot):
                    self._report(snapshot, error)
                else:
                    logger.info("%r now serves version %d.", self.name, snapshot.number)
        # Old versions go only when all that replace them serve. An emptied folder changes nothing.
        numbers = {snapshot.number for snapshot in wanted}
        if numbers and numbers == {snapshot.number for snapshot in before} and numbers <= self._versions.keys():
            for number in self._versions.keys() - numbers:
                logger.info("%r no longer serves version %d.", self.name, number)
                if labels := sorted(label for label, target in self._labels.items() if target == number):
                    logger.warning("The labels %s of %r now get 404: version %d is gone.", labels, self.name, number)
            self._serve({number: self._versions[number] for number in numbers})

    async def _load_absent(self) -> None:
        try:
            await self._load_first_versions()
        except Error as error:
            if self.is_passing(error):
                raise
            self.absence = error.with_traceback(None)
            self._loader.metrics.count_failed_reload(self.name)
            logger.warning("%r is still not served. %s", self.name, error)
        else:
            self.absence = None
            logger.info("%r now serves version %s.", self.name, " and ".join(map(str, self._versions)))

    async def _load_inherited(self) -> None:
        for snapshot in self.inherited:
            if await look_on_thread(self.base, take_snapshot, snapshot.number, snapshot.path) != snapshot:
                raise FailedPreconditionError(f"{snapshot.path} has changed since the other workers loaded it.")
            if (error := await self._try_to_add(snapshot)) and not await self._add_cold(snapshot, error):
                raise error
        self._is_loaded, self.inherited = True, []

    async def _load_first_versions(self) -> None:
        failures: dict[Path, tuple[Snapshot, Error]] = {}
        self._broken = {}
        earlier, asked = self._earlier, self.config.versions
        if isinstance(earlier, ServedFolder) and earlier.base == self.base:
            # Versions that are loaded already are taken over, even if their files have changed or gone.
            self._serve(
                {each.number: each for each in earlier.versions().values() if not asked or each.number in asked}
            )
        while True:
            wanted = await look_on_thread(self.base, self.look, failures)
            untried = [snapshot for snapshot in wanted if snapshot.number not in self._versions]
            if not untried:
                break
            for snapshot in untried:
                if error := await self._try_to_add(snapshot):
                    failures[snapshot.path] = snapshot, error
        for snapshot, error in list(failures.values()):
            if not self._versions and not (earlier and earlier.versions()) and await self._add_cold(snapshot, error):
                del failures[snapshot.path]
        if not self._versions:
            raise next(iter(failures.values()))[1] if failures else await self._why_nothing_is_found()
        numbers = [snapshot.number for snapshot in wanted] or list(self._versions)[: self.config.latest]
        self._serve({number: self._versions[number] for number in numbers})
        self._is_loaded, self._earlier = True, None
        for snapshot, failure in failures.values():
            self._report(snapshot, failure)

    async def _why_nothing_is_found(self) -> Error:
        path, asked = self.config.path, self.config.versions
        if found := await look_on_thread(self.base, list_versions, self.base):
            return NotFoundError(f"{path} holds the versions {sorted(found)}, and none of {sorted(asked or ())}.")
        try:  # The load will fail, with a message that names the usual mistakes in a path.
            model = await opener(self._load_options)(path, **self._load_options)
        except Error as error:
            return error
        await model.aclose()  # it has come just now, and the next try will find it
        return NotFoundError(f"There was no model at {path}.")

    def _is_tried(self, snapshot: Snapshot) -> bool:
        serving = self._versions.get(snapshot.number)
        return snapshot == self._broken.get(snapshot.path) or (serving is not None and serving.snapshot == snapshot)

    async def _try_to_add(self, snapshot: Snapshot, **options: Any) -> Error | None:
        """Load and serve a version, or mark it as broken and return why. `options` replace those for loading."""
        try:
            await self._add(snapshot, {**self._load_options, **options})
        except Error as error:
            if self.is_passing(error):
                raise
            self._broken[snapshot.path] = snapshot
            return error
        self._broken.pop(snapshot.path, None)
        return None

    async def _add_cold(self, snapshot: Snapshot, error: Error) -> bool:
        """Try a broken version again without its recorded warm-up requests, which may be all that is wrong with it."""
        warmup = self._load_options.get("warmup")
        if not isinstance(warmup, str) or not snapshot.has_warmup_requests():
            return False
        if await self._try_to_add(snapshot, warmup=None):
            return False
        logger.warning("%r serves version %d cold, since no other can serve. %s", self.name, snapshot.number, error)
        return True

    async def _add(self, snapshot: Snapshot, load_options: Mapping[str, Any]) -> None:
        version = await self._loader.load(self.name, snapshot, load_options)
        try:
            version.require_fit_to_serve(next(iter((self._earlier or self).versions().values()), None))
            if self._dropped:
                raise ClosedError("It is served no longer.")
            self._serve({**self._versions, snapshot.number: version})
        finally:
            version.holders -= 1

    def _serve(self, versions: Mapping[int, ServedVersion]) -> None:
        for version in versions.values():
            version.holders += 1
        before, self._versions = self._versions, dict(sorted(versions.items(), reverse=True))
        for version in before.values():
            version.holders -= 1

    def _report(self, snapshot: Snapshot, error: Error) -> None:
        self._loader.metrics.count_failed_reload(self.name)
        serving = " and ".join(map(str, self._versions))
        logger.warning("%r stays at version %s, as %s did not load. %s", self.name, serving, snapshot.path, error)
