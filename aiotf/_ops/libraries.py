"""Loads libraries of custom ops. They stay for the life of the process."""

import contextlib
import ctypes
import importlib.util
import mmap
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from aiotf._ops.registry import reread_registered_ops
from aiotf._platform import IS_LINUX
from aiotf._platform.library import FRAMEWORK_NAME, OP_LIBRARY_SUFFIXES
from aiotf._util.checks import require_path
from aiotf.errors import NotFoundError
from aiotf.native import call, load, without_gil

OpLibraries: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]"

_OP_FOLDERS = frozenset({"ops", "custom_ops"})
_GLOBAL_FLAGS = "pywrap_dlopen_global_flags.py"
_loaded: set[Path] = set()
_loading = threading.Lock()


def load_op_libraries(libraries: Iterable[str | os.PathLike[str]]) -> None:
    files = [file.resolve() for library in libraries for file in _files_of(library)]
    with _loading:
        if _loaded.issuperset(files):
            return
        if _python_shares_framework():
            _share_framework()
        try:
            for file in files:
                if file not in _loaded:
                    call(without_gil.TF_LoadLibrary, os.fsencode(file), context=f"Cannot load the op library {file}")
                    _loaded.add(file)
        finally:
            reread_registered_ops()


def _python_shares_framework() -> bool:
    """Whether `import tensorflow` makes this build's symbols global, as 2.21's does. Its op libraries rely on that."""
    return IS_LINUX and Path(load()._name).with_name("python").joinpath(_GLOBAL_FLAGS).is_file()


def _share_framework() -> None:
    """An op library then uses TensorFlow's code in place of its own copies, with which tensorflow-text aborts."""
    # Those symbols include BoringSSL's. A module that is loaded later would take them for OpenSSL's, and crash.
    for module in "ssl", "hashlib":
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    with contextlib.suppress(OSError):  # a build in one piece has no such library
        ctypes.CDLL("libtensorflow_framework.so.2", os.RTLD_NOLOAD | os.RTLD_GLOBAL)


def _extends_tensorflow(file: Path) -> bool:
    """Whether a shared library links to TensorFlow, and is neither a module of Python's nor a part of some."""
    if "pybind" in file.name or not file.stat().st_size:
        return False
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(FRAMEWORK_NAME) >= 0 and data.find(b"PyInit_") < 0


def _files_of(library: str | os.PathLike[str]) -> list[Path]:
    path = require_path("An op library", library)
    if path.is_file():
        return [path]
    # A top-level package is found without being imported, which would import tensorflow.
    name = library.replace("-", "_") if isinstance(library, str) else ""
    package = importlib.util.find_spec(name) if name.isidentifier() else None
    if package is None:
        raise NotFoundError(f"The op library {os.fspath(library)!r} is neither a file nor an installed package.")
    files = sorted(
        file
        for folder in package.submodule_search_locations or ()
        for file in Path(folder).rglob("*")
        if file.suffix in OP_LIBRARY_SUFFIXES
        if _OP_FOLDERS.intersection(file.relative_to(folder).parts) or _extends_tensorflow(file)
    )
    if not files:
        raise NotFoundError(f"The package {name!r} has no library of ops. Give the path of the file.")
    return files
