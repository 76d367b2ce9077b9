"""Looks at a model's folder of versions, on a disk or in an object store. This blocks, so it runs on a thread.

Nothing on a disk makes it raise. A store that cannot be read raises an `Error`, and so never looks empty.
"""

import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import anyio.to_thread

from aiotf._loading import remote_models
from aiotf._loading.model_files import GRAPH_FILE, MODEL_PARTS
from aiotf._loading.urls import Url
from aiotf.errors import FailedPreconditionError
from aiotf.serving._catalog.config import LARGEST_VERSION

_T = TypeVar("_T")

_UNNUMBERED_VERSION = 1


class Snapshot(NamedTuple):
    """A version's files at one moment. Two are equal only if nothing was written, replaced or made readable."""

    number: int
    path: Path
    files: frozenset[tuple[str, int, int, object]]  # each one's name, mode, size and times of change or revision

    def has_warmup_requests(self) -> bool:
        return any(name.endswith("tf_serving_warmup_requests") for name, *_ in self.files)

    def special_file(self) -> str | None:
        """A pipe or a device, which a load could wait on for ever."""
        special = (stat.S_IFIFO, stat.S_IFCHR, stat.S_IFBLK)
        return min((name for name, mode, _, _ in self.files if stat.S_IFMT(mode) in special), default=None)


async def look_on_thread(base: Path, look: Callable[..., _T], *args: Any) -> _T:
    """Call `look`, which reads the folder `base`."""
    if not isinstance(base, Url):
        return await anyio.to_thread.run_sync(look, *args)
    # A store in an outage takes 10 s to fail. That must neither use up anyio's 40 threads nor delay a shutdown.
    try:
        return await anyio.to_thread.run_sync(look, *args, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    except ModuleNotFoundError as error:  # Its message names the extra to install.
        raise FailedPreconditionError(str(error)) from None


def version_number(path: Path) -> int:
    return int(path.name) if _is_version(path.name) else _UNNUMBERED_VERSION


def list_versions(base: Path) -> dict[int, Path]:
    """Highest first. A path to a single model is its own only version."""
    if isinstance(base, Url):
        found = remote_models.list_versions(base)
        return {version_number(url): url for url in found if url.parent != base or _is_version(url.name)}
    if os.path.isfile(base):
        base = base.parent if base.name == GRAPH_FILE else base
        return {version_number(base): base}
    if os.path.lexists(base / GRAPH_FILE):
        return {version_number(base): base}
    numbered = [(int(name), base / name) for name in _names_in(base) if _is_version(name)]
    return {number: path for number, path in sorted(numbered, reverse=True) if os.path.isdir(path)}


def take_snapshot(number: int, path: Path) -> Snapshot:
    if isinstance(path, Url):
        stored = remote_models.list_model_files(path)
        return Snapshot(number, path, frozenset((str(file.url), 0, file.size, file.revision) for file in stored))
    files = set()
    entered = set()  # links may form a cycle
    # Only what a load reads counts, so a log or a checkpoint beside the model causes no reload.
    unvisited = [path] if os.path.isfile(path) else [path / part for part in MODEL_PARTS]
    while unvisited:
        file = unvisited.pop()
        try:
            status = file.stat()
        except OSError:
            continue  # absent, or a link to nothing: if the model needs it, the load will say so
        # On Windows, `st_ctime_ns` is the time of creation and does not show a write.
        files.add((str(file), status.st_mode, status.st_size, (status.st_ctime_ns, status.st_mtime_ns)))
        if stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in entered:
            entered.add((status.st_dev, status.st_ino))
            unvisited += [file / name for name in _names_in(file)]
    return Snapshot(number, path, frozenset(files))


def _is_version(name: str) -> bool:
    return name.isdecimal() and int(name) <= LARGEST_VERSION


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
