"""TensorFlow's C API: calling it, checking its statuses, and owning what it returns. Internal."""

import ctypes
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from aiotf import errors
from aiotf._library import open_library
from aiotf._pool import defer, fork_error, in_unsafe_fork, start_background_threads, this_thread
from aiotf._prototypes import PROTOTYPES, Buffer

__all__: list[str] = []

_library: ctypes.CDLL | None = None
_loading = threading.Lock()


def load() -> ctypes.CDLL:
    """Load the library if need be. The first call takes about half a second."""
    global _library
    if in_unsafe_fork():
        raise fork_error()
    with _loading:
        if _library is None:
            _library = open_library()
    start_background_threads()
    return _library


class _Functions:
    """The functions of `PROTOTYPES` as attributes, each bound on its first use."""

    def __init__(self, function_type: Callable[..., Any]) -> None:
        self._function_type = function_type

    def __getattr__(self, name: str) -> Any:
        if name not in PROTOTYPES:
            raise AttributeError(name)
        function = self._function_type(*PROTOTYPES[name])((name, load()))
        setattr(self, name, function)
        return function

    def unbind(self) -> None:
        for name in PROTOTYPES:
            self.__dict__.pop(name, None)


# Giving up the GIL costs a hand-over, so `quick` keeps it: only for calls that take no lock and no time.
quick: Final[Any] = _Functions(ctypes.PYFUNCTYPE)
blocking: Final[Any] = _Functions(ctypes.CFUNCTYPE)

# (address, length, flags) -> a view of that memory, valid only while its owner lives.
memory_at: Final = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
WRITABLE: Final = 0x200
# (address, length) -> a copy. `ctypes.string_at` is limited to 2 GiB.
bytes_at: Final = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class _Status:
    def __init__(self) -> None:
        self._delete = quick.TF_DeleteStatus
        self.pointer: int = quick.TF_NewStatus()

    def __del__(self) -> None:
        if hasattr(self, "pointer"):
            self._delete(self.pointer)


_thread = threading.local()


def thread_status() -> int:
    """This thread's TF_Status. It is OK between calls, as `check` resets it."""
    try:
        status: _Status = _thread.status
    except AttributeError:
        status = _thread.status = _Status()
    return status.pointer


def check(status: int, context: str = "") -> None:
    code = quick.TF_GetCode(status)
    if code:
        message = quick.TF_Message(status).decode(errors="replace").strip()
        quick.TF_SetStatus(status, 0, b"")
        raise errors.from_status(code, f"{context}: {message}" if context else message)


def call(function: Callable[..., Any], *args: Any, context: str = "") -> Any:
    """Call a function whose last argument is a status, and raise its error after `context`."""
    status = thread_status()
    result = function(*args, status)
    check(status, context)
    return result


class LiveObject(NamedTuple):
    kind: str
    label: str


# Every native object that aiotf must free, by address. An entry is removed before its object is freed,
# since another thread may be given the same address at once.
live: Final[dict[int, LiveObject]] = {}


def live_handles() -> dict[str, int]:
    """How many native objects are alive, by kind. Kinds with none are left out."""
    return dict(Counter(entry.kind for entry in live.copy().values()))


class Handle:
    """The sole owner of one native object. It frees on `free`, at the end of a `with`, or when collected."""

    __slots__ = ("_delete", "pointer")

    def __init__(self, kind: str, pointer: int, delete: Callable[[int], object], label: str = "") -> None:
        self.pointer = pointer
        self._delete = delete
        live[pointer] = LiveObject(kind, label)

    def free(self) -> None:
        pointer, self.pointer = self.pointer, 0
        if pointer:
            del live[pointer]
            self._delete(pointer)

    def __enter__(self) -> int:
        return self.pointer

    def __exit__(self, *exception: object) -> None:
        self.free()

    def __del__(self) -> None:
        if not self.pointer or sys.is_finalizing() or in_unsafe_fork():
            return
        if this_thread.is_ours:
            self.free()
        else:
            defer(self.free)


class BorrowedBuffer:
    """A TF_Buffer over Python bytes, to pass as an argument."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._buffer = Buffer(ctypes.cast(data, ctypes.c_void_p), len(data), None)  # type: ignore[arg-type]
        self._as_parameter_ = ctypes.addressof(self._buffer)


def new_buffer() -> Handle:
    return Handle("buffer", quick.TF_NewBuffer(), blocking.TF_DeleteBuffer)


def buffer_bytes(pointer: int) -> bytes:
    buffer = Buffer.from_address(pointer)
    return bytes(bytes_at(buffer.data, buffer.length))


def call_for_bytes(function: Callable[..., Any], *args: Any, context: str = "") -> bytes:
    """Call a function whose last arguments are a buffer to fill and a status."""
    with new_buffer() as buffer:
        call(function, *args, buffer, context=context)
        return buffer_bytes(buffer)


def _after_fork_in_child() -> None:
    global _loading
    _loading = threading.Lock()
    # The next call goes through `load`, which refuses it or starts the background threads anew.
    quick.unbind()
    blocking.unbind()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork_in_child)
