"""The temporary folder that a model is downloaded or exported to."""

import errno
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from aiotf._loading.model_files import SIDE_FILES

OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Scratch:
    """It is made at its first use. If nothing has removed it, the interpreter's exit does."""

    def __init__(self) -> None:
        self._root: Path | None = None
        self._finalizer: weakref.finalize[..., Scratch] | None = None
        self._originals: dict[str, str] = {}

    def new_folder(self) -> Path:
        if self._root is None:
            self._root = Path(tempfile.mkdtemp(prefix="aiotf-"))
            self._finalizer = weakref.finalize(self, _remove, self._root, os.getpid())
        return Path(tempfile.mkdtemp(dir=self._root))

    def stands_for(self, local: Path, original: Path) -> None:
        self._originals[str(local)] = str(original)

    def with_original_paths(self, message: str) -> str:
        """A user can do nothing with the name of a temporary file that is gone by the time that they read it."""
        for local, original in self._originals.items():
            message = message.replace(local, original)
        return message

    def keep_side_files(self, model: Path | None) -> None:
        """Once a model is open, its graph and variables are in memory. Its runs and `save` may still read the rest."""
        if self._root is None:
            return
        parts = [] if model is None else [model / name for name in SIDE_FILES]
        files = [path for path in self._root.rglob("*") if path.is_file()]
        unneeded = [file for file in files if not any(file.is_relative_to(part) for part in parts)]
        if len(unneeded) == len(files):
            self.remove()
        else:
            for file in unneeded:
                file.unlink()

    def remove(self) -> None:
        if self._finalizer is not None:
            self._finalizer()


def _remove(root: Path, owner: int) -> None:
    if os.getpid() == owner:  # the exit of a forked child must leave its parent's files
        shutil.rmtree(root, ignore_errors=True)
