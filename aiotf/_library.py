"""Finds TensorFlow's shared library and opens it."""

import ctypes
import ctypes.util
import importlib.util
import os
import re
import sys
from pathlib import Path

from aiotf._prototypes import PROTOTYPES
from aiotf.errors import LibraryError

OLDEST_VERSION = (2, 16)

_REMEDY = (
    "Install TensorFlow with `pip install 'tensorflow-cpu>=2.16'` (aiotf's `cpu` extra; the package is "
    "`tensorflow` on Arm and macOS), or set AIOTF_LIBRARY to the path of a libtensorflow."
)
_FILE_NAMES = {
    "darwin": ("libtensorflow_cc.2.dylib", "libtensorflow.2.dylib"),
    "win32": ("tensorflow.dll",),
}.get(sys.platform, ("libtensorflow_cc.so.2", "libtensorflow.so.2"))


def open_library() -> ctypes.CDLL:
    # Read once, as the library loads. Errors still show.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    path = _locate()
    try:
        _preload(path)
        library = ctypes.CDLL(path)
    except OSError as error:
        raise LibraryError(f"Cannot load TensorFlow's library {path}: {error}. {_REMEDY}") from None
    if not hasattr(library, "TF_Version"):
        raise LibraryError(f"{path} is not TensorFlow's C library. {_REMEDY}")
    version = ctypes.CFUNCTYPE(*PROTOTYPES["TF_Version"])(("TF_Version", library))()
    check_version(path, version.decode())
    missing = [name for name in PROTOTYPES if not hasattr(library, name)]
    if missing:
        raise LibraryError(f"{path} lacks {', '.join(missing[:5])} of TensorFlow's C API. {_REMEDY}")
    return library


def check_version(path: str, version: str) -> None:
    if tuple(int(number) for number in re.findall(r"\d+", version)[:2]) < OLDEST_VERSION:
        raise LibraryError(f"{path} is TensorFlow {version}, which is too old. {_REMEDY}")


def _locate() -> str:
    chosen = os.environ.get("AIOTF_LIBRARY")
    if chosen:
        if os.path.isdir(chosen):
            return _library_in(Path(chosen), Path(chosen, "lib")) or chosen
        return chosen
    wheel = importlib.util.find_spec("tensorflow")
    folders = [Path(folder) for folder in wheel.submodule_search_locations or ()] if wheel else []
    found = _library_in(*folders, Path(sys.prefix, "lib")) or ctypes.util.find_library("tensorflow")
    if found is None:
        raise LibraryError(f"TensorFlow's library was not found. {_REMEDY}")
    return found


def _library_in(*folders: Path) -> str | None:
    return next((str(folder / name) for folder in folders for name in _FILE_NAMES if (folder / name).is_file()), None)


def _preload(path: str) -> None:
    """`ctypes.CDLL` holds the GIL through the half second of loading. libc's `dlopen`, called first, does not."""
    if sys.platform != "win32":
        dlopen = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)(("dlopen", ctypes.CDLL(None)))
        dlopen(os.fsencode(path), os.RTLD_NOW | os.RTLD_LOCAL)
