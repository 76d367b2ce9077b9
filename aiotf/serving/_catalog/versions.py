"""The versions that an app has loaded. Each stays open for as long as anything holds it."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import anyio

from aiotf import CallInfo, Error, Model
from aiotf._model.lookup import find_signature
from aiotf.errors import ClosedError, FailedPreconditionError, InvalidArgumentError, NotFoundError, UnknownError
from aiotf.serving._catalog.config import opener
from aiotf.serving._catalog.folders import Snapshot, version_number
from aiotf.serving._metrics import Metrics


class ServedVersion:
    """One `Model` under a version number. `holders` counts the requests and the `Served` that keep it open."""

    def __init__(self, model: Model, snapshot: Snapshot | None = None) -> None:
        self._path = model.path  # read once, since a reload on another thread changes it
        self.number = version_number(self._path) if snapshot is None else snapshot.number
        self.model = model
        self.snapshot = snapshot
        self.signatures = model.signatures
        self.holders = 0

    def require_fit_to_serve(self, replaced: "ServedVersion | None") -> None:
        """A signature may be dropped on purpose, but one that ran must not be broken, and one must be left."""
        if not self.signatures:
            raise FailedPreconditionError(f"The model at {self._path} has no signature, so nothing can be served.")
        for name in self.signatures:
            if replaced and _can_run(replaced.model, name):
                find_signature(self.model, name)  # which raises the reason if it cannot run here

    def require_unchanged(self) -> None:
        """Raise, after a run, if the `Model` is the user's and was reloaded, as another version may have answered."""
        if self.model.path != self._path:
            raise NotFoundError(f"Version {self.number} was replaced during the request.")


class Loader:
    def __init__(self, metrics: Metrics) -> None:
        self.metrics = metrics
        self.closed = False
        # Requests by model name. It is kept here since a change of config replaces a model's `Served`.
        self.pending: Counter[str] = Counter()
        self._open: list[ServedVersion] = []

    async def close_unheld(self) -> None:
        await self._close([version for version in self._open if not version.holders])

    async def aclose(self) -> None:
        self.closed = True
        await self._close(list(self._open))

    async def load(self, name: str, snapshot: Snapshot, load_options: Mapping[str, Any]) -> ServedVersion:
        """The new version has one holder, the caller, who must let go of it. Every failure is an `aiotf.Error`."""
        if special := snapshot.special_file():
            raise InvalidArgumentError(f"{special} is a pipe or a device, not a file.")
        on_call = _both(self.metrics.call_observer(name), load_options.get("on_call"))
        try:
            model = await opener(load_options)(snapshot.path, **{**load_options, "on_call": on_call})
        except Error:
            raise
        except Exception as error:
            raise UnknownError(f"Cannot load {snapshot.path}: {error!r}.") from error
        if self.closed:
            await model.aclose()
            raise ClosedError("The app is closed.")
        version = ServedVersion(model, snapshot)
        version.holders = 1
        self._open.append(version)
        self.metrics.watch(name, model)
        return version

    async def _close(self, versions: list[ServedVersion]) -> None:
        async def close(model: Model) -> None:
            try:
                await model.aclose()
            finally:
                self.metrics.forget(model)

        async with anyio.create_task_group() as group:
            for version in versions:
                self._open.remove(version)
                group.start_soon(close, version.model)


def _can_run(model: Model, signature: str) -> bool:
    try:
        return bool(find_signature(model, signature))
    except Error:
        return False


def _both(ours: Callable[[CallInfo], object], theirs: Any) -> Any:
    if theirs is None:
        return ours
    if not callable(theirs) or inspect.iscoroutinefunction(theirs):
        return theirs  # `Model.load` refuses it, and says why
    return lambda call: (ours(call), theirs(call))
