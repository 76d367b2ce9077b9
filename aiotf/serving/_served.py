"""One served model: loading it, following its folder of versions, and closing it."""

import logging
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread

from aiotf import Error, Model
from aiotf.errors import ClosedError

logger = logging.getLogger("aiotf.serving")

_UNNUMBERED_VERSION = 1
_LOAD_POLL_SECONDS = 0.01

# A version's folder, with the name, size and time of each file in it.
_Snapshot = tuple[Path, frozenset[tuple[Path, int, int]]]


class Served:
    """A model given as a path is owned here. One given loaded stays the caller's to reload and close."""

    def __init__(self, name: str, source: Model | str | os.PathLike[str], load_options: Mapping[str, Any]) -> None:
        self.name = name
        self.model = source if isinstance(source, Model) else None
        self.pending = 0
        self.failed_reloads = 0
        self._path = None if isinstance(source, Model) else Path(os.path.expanduser(source)).absolute()
        self._load_options = load_options
        self._closed = False
        # Never waited on, so that it belongs to no loop and blocks none.
        self._loading = threading.Lock()
        self._candidate: _Snapshot | None = None
        self._broken: dict[Path, _Snapshot] = {}

    @property
    def version(self) -> int:
        folder = self.model.path.name if self.model else ""
        return int(folder) if folder.isdecimal() else _UNNUMBERED_VERSION

    async def load(self) -> Model:
        """Load it, unless that is done. Of several callers, one loads and the others wait."""
        while self.model is None and not self._closed:
            if self._path is not None and self._loading.acquire(blocking=False):
                try:
                    self.model = self.model or await Model.load(self._path, **self._load_options)
                finally:
                    self._loading.release()
                if self._closed:
                    await self.aclose()
            else:
                await anyio.sleep(_LOAD_POLL_SECONDS)
        if self.model is None or self._closed:
            raise ClosedError("The app is closed.")
        return self.model

    async def follow_versions(self) -> None:
        """Switch to the highest version, once two looks in a row find its files the same: a copy may be under way."""
        model, base = self.model, self._path
        if model is None or base is None or model.path.parent != base or not self._loading.acquire(blocking=False):
            return
        try:
            before, self._candidate = self._candidate, await anyio.to_thread.run_sync(self._look, base, model.path)
            if before is not None and before == self._candidate:
                await self._switch(model, before)
        finally:
            self._loading.release()

    async def aclose(self) -> None:
        self._closed = True
        if self._path is not None and self.model is not None:
            await self.model.aclose()

    def _look(self, base: Path, serving: Path) -> _Snapshot | None:
        """The highest version that is not known to be broken, or None if that one serves already."""
        try:
            numbered = [child for child in base.iterdir() if child.name.isdecimal()]
            for folder in sorted(numbered, key=lambda child: int(child.name), reverse=True):
                if folder == serving:
                    break
                if os.path.isfile(folder / "saved_model.pb"):
                    # A link to nothing must not hide the version for ever.
                    files = [(file, file.stat() if file.exists() else file.lstat()) for file in folder.rglob("*")]
                    snapshot = folder, frozenset((file, stat.st_size, stat.st_ctime_ns) for file, stat in files)
                    if snapshot != self._broken.get(folder):
                        return snapshot
        except OSError:
            pass  # files are being moved: the next look will tell
        return None

    async def _switch(self, model: Model, snapshot: _Snapshot) -> None:
        folder = snapshot[0]
        try:
            await model.reload(folder)
        except ClosedError:
            pass
        except Error as error:
            self._broken[folder] = snapshot
            self.failed_reloads += 1
            logger.warning("%r stays at version %d, as %s did not load. %s", self.name, self.version, folder, error)
        else:
            logger.info("%r is now at version %d.", self.name, self.version)
