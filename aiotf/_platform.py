"""What differs between Linux, macOS and Windows, and between CPUs. It imports nothing of aiotf."""

import contextlib
import ctypes
import errno
import functools
import importlib
import os
import re
import sys
import time
from pathlib import Path
from typing import IO, Any, Final

IS_WINDOWS: Final = sys.platform == "win32"

# The clock of every deadline. Before Python 3.13, Windows's `time.monotonic` moves only every 15.6 ms.
monotonic: Final = time.perf_counter if IS_WINDOWS else time.monotonic
# Whether an event loop's timer of a millisecond is worth setting. Windows's may fire 15.6 ms early or late.
HAS_FINE_TIMERS: Final = not IS_WINDOWS

# The files that export TensorFlow's C API, in a wheel's `tensorflow` folder or in a folder of libraries.
# On Windows it is part of a Python extension's code, and `tensorflow_cc.2.dll` is an empty stub.
_LIBRARY_FILES: Final = {
    "darwin": ("libtensorflow_cc.2.dylib", "libtensorflow.2.dylib"),
    "win32": ("python/_pywrap_tensorflow_common.dll", "python/_pywrap_tensorflow_internal.pyd", "tensorflow.dll"),
    "linux": ("libtensorflow_cc.so.2", "libtensorflow.so.2"),
}
# How the libraries of custom ops end. Many projects call theirs ".so" on every platform.
OP_LIBRARY_SUFFIXES: Final = {"darwin": (".so", ".dylib"), "win32": (".so", ".dll")}.get(sys.platform, (".so",))
# An op library names one of these among the libraries that it needs.
FRAMEWORK_NAME: Final = b"_pywrap_tensorflow" if IS_WINDOWS else b"libtensorflow_framework"
# The constructor of tsl::port::ScopedFlushDenormal, and the destructor of its one member. The C API has neither, and
# Windows's wheel of TensorFlow 2.16 does not export them.
FLUSH_SYMBOLS: Final = (
    ("??0ScopedFlushDenormal@port@tsl@@QEAA@XZ", "??1ScopedRestoreFlushDenormalState@port@tsl@@QEAA@XZ")
    if IS_WINDOWS
    else ("_ZN3tsl4port19ScopedFlushDenormalC1Ev", "_ZN3tsl4port31ScopedRestoreFlushDenormalStateD1Ev")
)


def library_in(folder: Path, platform: str = sys.platform) -> Path | None:
    """TensorFlow's library, if the folder has it."""
    names = _LIBRARY_FILES.get(platform, _LIBRARY_FILES["linux"])
    return next((folder / name for name in names if (folder / name).is_file()), None)


def preload(path: str) -> None:
    """Load a library with the GIL released, and leave errors to `ctypes.CDLL`.

    That holds the GIL through the half second that TensorFlow's takes to load, unless it is loaded already.
    """
    if sys.platform == "win32":
        # As ctypes does, look for what it needs in its own folder and in the default ones, but not on the PATH.
        search = 0x100 | 0x1000
        ctypes.WinDLL("kernel32").LoadLibraryExW(ctypes.c_wchar_p(os.path.abspath(path)), None, search)
    else:
        dlopen = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)(("dlopen", ctypes.CDLL(None)))
        dlopen(os.fsencode(path), os.RTLD_NOW | os.RTLD_LOCAL)


def glibc() -> ctypes.CDLL | None:
    """The C library, if it is GNU's. Several fast paths and safeguards use calls that no other has."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "gnu_get_libc_version") else None


def onednn_is_enabled(library: ctypes.CDLL) -> bool:
    """Whether TensorFlow picks oneDNN's kernels by itself, given TF_ENABLE_ONEDNN_OPTS and the CPU.

    The C API cannot tell, so this calls the C++ function, by the name that each compiler gives it.
    """
    for name in "IsMKLEnabled", "IsMklEnabled":
        symbol = f"?{name}@tensorflow@@YA_NXZ" if IS_WINDOWS else f"_ZN10tensorflow12{name}Ev"
        if hasattr(library, symbol):
            return bool(ctypes.CFUNCTYPE(ctypes.c_bool)((symbol, library))())
    return False


def global_pool_switch(library: ctypes.CDLL) -> ctypes.c_bool | None:
    """While this C++ variable is false, a new session gets its own pool for ops. Windows does not export it."""
    try:
        return ctypes.c_bool.in_dll(library, "_ZN10tensorflow11LocalDevice22use_global_threadpool_E")
    except ValueError:
        return None


@functools.cache
def cpu_has(feature: str) -> bool:
    """By NumPy's name for a feature, such as "AVX2" or "AVX512BF16"."""
    features: dict[str, bool] = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    if feature in features or not features.get("AVX2"):
        return features.get(feature, False)
    # An older NumPy knows fewer features. Linux lists them all, in lower case and with underscores.
    with contextlib.suppress(OSError):
        return re.search(rf"\b{feature}\b", Path("/proc/cpuinfo").read_text().replace("_", ""), re.I) is not None
    return False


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
