"""TensorFlow's library on each platform: its files, how it is loaded, and the C++ names that aiotf looks up."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Final

from aiotf._platform import IS_WINDOWS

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
