"""Files, folders and streams."""

import errno
import glob
import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from aiotf._platform import IS_WINDOWS


def lock_file(file: IO[Any]) -> None:
    """Hold a file against other processes until it is closed. Raises `BlockingIOError` if another holds it."""
    if sys.platform == "win32":
        import msvcrt

        # Windows's locks also forbid reading, so this takes one byte far beyond the end of any real file.
        position = os.lseek(file.fileno(), 0, os.SEEK_CUR)
        os.lseek(file.fileno(), 1 << 43, os.SEEK_SET)
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError:
            raise BlockingIOError from None
        finally:
            os.lseek(file.fileno(), position, os.SEEK_SET)
    else:
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # some network disks have no locks
                raise


def sync_folder(folder: Path) -> None:
    """Make a rename in the folder survive a power cut. Windows cannot open a folder, and journals renames itself."""
    if not IS_WINDOWS:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network disks cannot sync a folder
                raise
        finally:
            os.close(descriptor)


def is_hidden(file: "os.DirEntry[str] | Path") -> bool:
    """Windows hides a file by an attribute, as it does the Thumbs.db and desktop.ini of a folder of pictures."""
    if sys.platform == "win32" and file.stat(follow_symlinks=False).st_file_attributes & stat.FILE_ATTRIBUTE_HIDDEN:
        return True
    return file.name.startswith(".")


def with_wildcards_expanded(arguments: Sequence[str]) -> list[str]:
    """Windows's shells leave * and ? to the program. No name there can hold either, though it may hold a bracket."""

    def expanded(text: str) -> list[str]:
        matches = glob.glob(text.replace("[", "[[]")) if IS_WINDOWS and ("*" in text or "?" in text) else []
        return [path for path in sorted(matches) if not is_hidden(Path(path))] or [text]

    return [path for text in arguments for path in expanded(text)]


def write_unbuffered(file: IO[bytes], data: bytes) -> None:
    """Write it all without the lock of the file's buffer, which the interpreter's exit would wait for.

    It goes through Python's raw file and not `os.write`, since only that gives Windows's console UTF-8 as text.
    """
    raw, rest = getattr(file, "raw", file), memoryview(data)
    while rest:
        written = raw.write(rest)
        if written is None:  # The stream is full, and whoever opened it has made it non-blocking.
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        rest = rest[written:]


def is_broken_pipe(error: OSError) -> bool:
    """Whether the reader of standard output has left, which Windows reports as an invalid argument."""
    if IS_WINDOWS and error.errno == errno.EINVAL and error.filename is None:
        return stat.S_ISFIFO(os.fstat(1).st_mode)
    return isinstance(error, BrokenPipeError)
