"""The versions of one model, and the switch from one to the next."""

import copy
import functools
import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from aiotf._calls.held import HeldCalls
from aiotf._core.job import NEW, Job
from aiotf._core.lifetime import Lifetime
from aiotf._core.lock import LOCK
from aiotf._core.threads import background
from aiotf._core.wakeup import deadline_error
from aiotf._model.signature import SignatureEndpoint
from aiotf._model.version import LoadedVersion, Settings, load_version
from aiotf._saving.saved_model import save_model
from aiotf._session.write_gate import WriteGate
from aiotf.errors import ClosedError

_logger = logging.getLogger("aiotf")


class Versions(Lifetime):
    """A model's lifetime. Its children are the version that serves and those that drain. Its jobs are reloads."""

    def __init__(self, first: LoadedVersion, settings: Settings) -> None:
        super().__init__(first.lifetime.label, free=lambda: None)
        self.current = first
        self.settings = settings
        self.pool = settings.executor._pool
        self.holds: Sequence[HeldCalls] = ()
        # What the sequences of the version that serves have in common, by their `state=`. Their batchers are in it.
        self.state_maps: dict[Hashable, Any] = {}
        # Reloads are numbered as they are called, so that a slow one never undoes a later one.
        self.last_reload = self.serving_reload = 0
        with LOCK:
            self.adopt(first.lifetime)

    def endpoint(self, name: Any) -> SignatureEndpoint:
        if self.closing:
            raise self.refusal()
        return self.current.endpoint(name)


class EndpointJob(Job):
    """A call of `method(endpoint, job, *args)`, on a signature of the version that serves when the job starts."""

    def __init__(self, versions: Versions, signature: Any, method: Callable[..., Any], *args: Any) -> None:
        super().__init__(versions.pool, versions, lambda job, *args: method(job.endpoint, job, *args), *args)
        self._find_endpoint = functools.partial(versions.endpoint, signature)

    def start(self) -> None:
        with LOCK:
            self.endpoint = self._find_endpoint()
            self.owner = self.endpoint.owner
            super().start()


class Save(Job):
    """Saves the version that serves when the job starts. It may wait long for writing calls, so it takes no worker."""

    def __init__(self, versions: Versions, folder: Path) -> None:
        super().__init__(background, versions, lambda job: save_model(job, job.version.opened, folder))
        self._versions = versions

    def start(self) -> None:
        with LOCK:
            self._versions.require_open()
            self.version = self._versions.current
            self.owner = self.version.lifetime
            super().start()


class Reload(Job):
    """Loads `path` and switches to it. Its answer is the lifetime of the version that was retired.

    It runs in the background, so that it takes no worker from the calls.
    """

    def __init__(self, versions: Versions, path: Path | None) -> None:
        super().__init__(background, versions, Reload._load_and_switch)
        self._versions = versions
        self._path = path
        self._ended = threading.Event()

    def start(self) -> None:
        with LOCK:
            if self.state is NEW:
                versions = self._versions
                self._number = versions.last_reload = versions.last_reload + 1
                self._earlier = [job._ended for job in versions.jobs if isinstance(job, Reload) and job._path]
                super().start()

    def abort(self, reason: BaseException | None) -> None:
        self._ended.set()  # an aborted reload will not switch, so no later one need wait for it
        super().abort(reason)

    def finish(self) -> None:
        self._ended.set()
        super().finish()

    def _load_and_switch(self) -> Lifetime:
        versions = self._versions
        if self._path is None:
            # An earlier reload may be switching to a new path. Wait for it, and look at the path that it leaves.
            for ended in self._earlier:
                ended.wait()
        source = copy.copy(versions.current.source)
        source.path = self._path or source.path
        new = load_version(self, source, versions.settings, replacing=versions.current)
        with LOCK:
            versions.adopt(new.lifetime)
            if versions.closing or self.stopped or not self.is_wanted():
                new.lifetime.close()
                if not (versions.closing or self.stopped):
                    raise deadline_error()
                raise ClosedError(f"The {versions.label} was closed during the reload.")
            retired = new
            if self._number > versions.serving_reload:
                retired, versions.current, versions.serving_reload = versions.current, new, self._number
                versions.state_maps = {}
                # Only when it is freed, since the calls that it has accepted may still write.
                runtime = retired.opened.runtime
                runtime.when_freed.callback(_warn_of_lost_writes, runtime.write_gate, retired.folder)
            retired.lifetime.close_after_children()  # a version's children are its open sequences
        if retired is not new:
            _logger.info("Switched from %s to %s.", retired.folder, new.folder)
        return retired.lifetime


def _warn_of_lost_writes(gate: WriteGate, folder: Path) -> None:
    if gate.has_unsaved_writes:
        _logger.warning(
            "The reload discarded writes to the variables or tables of %s that were not saved. To keep such writes, "
            "await model.save(folder) first.",
            folder,
        )
