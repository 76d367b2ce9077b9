"""Locking a file, and making a rename last."""

import errno
import os
import sys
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
