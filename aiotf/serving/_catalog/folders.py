"""Looks at a model's folder of versions. This blocks, so it runs on a thread. Nothing that it finds makes it raise."""

import os
import stat
from pathlib import Path
from typing import NamedTuple

from aiotf.serving._catalog.config import LARGEST_VERSION

_UNNUMBERED_VERSION = 1
# All that a load reads. A log or a checkpoint beside them must not cause reloads.
_MODEL_PARTS = ("saved_model.pb", "variables", "assets", "assets.extra")


class Snapshot(NamedTuple):
    """A version's files at one moment. Two are equal only if nothing was written, replaced or made readable."""

    number: int
    path: Path
    files: frozenset[tuple[str, int, int, object]]  # each one's name, mode, size and times of change

    def has_warmup_requests(self) -> bool:
        return any(name.endswith("tf_serving_warmup_requests") for name, *_ in self.files)

    def special_file(self) -> str | None:
        """A pipe or a device, which a load could wait on for ever."""
        special = (stat.S_IFIFO, stat.S_IFCHR, stat.S_IFBLK)
        return min((name for name, mode, _, _ in self.files if stat.S_IFMT(mode) in special), default=None)


def version_number(path: Path) -> int:
    return int(path.name) if _is_version(path.name) else _UNNUMBERED_VERSION


def list_versions(base: Path) -> dict[int, Path]:
    """Highest first. A path to a single model is its own only version."""
    if os.path.isfile(base):
        base = base.parent if base.name == _MODEL_PARTS[0] else base
        return {version_number(base): base}
    if os.path.lexists(base / _MODEL_PARTS[0]):
        return {version_number(base): base}
    numbered = [(int(name), base / name) for name in _names_in(base) if _is_version(name)]
    return {number: path for number, path in sorted(numbered, reverse=True) if os.path.isdir(path)}


def take_snapshot(number: int, path: Path) -> Snapshot:
    files = set()
    entered = set()  # links may form a cycle
    unvisited = [path] if os.path.isfile(path) else [path / part for part in _MODEL_PARTS]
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
