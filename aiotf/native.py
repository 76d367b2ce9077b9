"""The binding to TensorFlow's C API: its functions, loading them, their statuses, and owning what they return.

Internal: nothing here is public except `live_handles`, which `aiotf` exports.
"""

import contextlib
import ctypes
import ctypes.util
import functools
import importlib.util
import os
import re
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from ctypes import Structure, c_bool, c_char_p, c_int, c_int64, c_size_t, c_ubyte, c_void_p
from pathlib import Path
from typing import Any, Final, NamedTuple

from aiotf import errors
from aiotf._core.fork import refuse_in_unsafe_child, reset_in_child
from aiotf._core.reaper import defer
from aiotf._core.threads import start_background_threads
from aiotf._platform.library import library_in, preload
from aiotf._platform.notices import set_abseil_log_level, without_load_notice
from aiotf.errors import LibraryError


class Port(Structure):
    """TF_Output and TF_Input."""

    _fields_ = (("operation", c_void_p), ("index", c_int))


class Buffer(Structure):
    """TF_Buffer."""

    _fields_ = (("data", c_void_p), ("length", c_size_t), ("deallocator", c_void_p))


P = c_void_p
STATUS = c_void_p

# Name -> (result, *arguments). Pointers of every type travel as plain integers.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "TF_Version": (c_char_p,),
    # Statuses and buffers
    "TF_NewStatus": (P,),
    "TF_DeleteStatus": (None, STATUS),
    "TF_SetStatus": (None, STATUS, c_int, c_char_p),
    "TF_GetCode": (c_int, STATUS),
    "TF_Message": (c_char_p, STATUS),
    "TF_NewBuffer": (P,),
    "TF_DeleteBuffer": (None, P),
    # Tensors
    "TF_AllocateTensor": (P, c_int, P, c_int, c_size_t),
    "TF_TensorFromProto": (None, P, P, STATUS),
    "TF_DeleteTensor": (None, P),
    "TF_TensorType": (c_int, P),
    "TF_NumDims": (c_int, P),
    "TF_Dim": (c_int64, P, c_int),
    "TF_TensorByteSize": (c_size_t, P),
    "TF_TensorData": (P, P),
    "TF_StringInit": (None, P),
    "TF_StringCopy": (None, P, c_char_p, c_size_t),
    "TF_StringGetDataPointer": (P, P),
    "TF_StringGetSize": (c_size_t, P),
    # The registry of ops
    "TF_GetAllOpList": (P,),
    "TF_GetRegisteredKernelsForOp": (P, c_char_p, STATUS),
    "TF_LoadLibrary": (P, c_char_p, STATUS),
    # Graphs
    "TF_NewGraph": (P,),
    "TF_DeleteGraph": (None, P),
    "TF_NewImportGraphDefOptions": (P,),
    "TF_DeleteImportGraphDefOptions": (None, P),
    "TF_ImportGraphDefOptionsSetPrefix": (None, P, c_char_p),
    "TF_ImportGraphDefOptionsAddInputMapping": (None, P, c_char_p, c_int, Port),
    "TF_ImportGraphDefOptionsRemapControlDependency": (None, P, c_char_p, P),
    "TF_ImportGraphDefOptionsSetValidateColocationConstraints": (None, P, c_ubyte),
    "TF_GraphVersions": (None, P, P, STATUS),
    "TF_GraphImportGraphDef": (None, P, P, P, STATUS),
    "TF_GraphToGraphDef": (None, P, P, STATUS),
    "TF_GraphOperationByName": (P, P, c_char_p),
    "TF_GraphNextOperation": (P, P, P),
    "TF_GraphGetTensorNumDims": (c_int, P, Port, STATUS),
    "TF_GraphGetTensorShape": (None, P, Port, P, c_int, STATUS),
    "TF_TryEvaluateConstant": (c_ubyte, P, Port, P, STATUS),
    "TF_GetHandleShapeAndType": (P, P, Port),
    "TF_SetHandleShapeAndType": (None, P, Port, c_char_p, c_size_t, STATUS),
    "TF_AddGradients": (None, P, P, c_int, P, c_int, P, STATUS, P),
    # Functions
    "TF_GraphToFunctionWithControlOutputs": (
        *(P, P, c_char_p, c_ubyte),
        *(c_int, P, c_int, P, c_int, P, P),  # the body, inputs and outputs
        *(c_int, P, P, P, c_char_p, STATUS),
    ),
    "TF_FunctionImportFunctionDef": (P, c_char_p, c_size_t, STATUS),
    "TF_GraphCopyFunction": (None, P, P, P, STATUS),
    "TF_GraphNumFunctions": (c_int, P),
    "TF_GraphGetFunctions": (c_int, P, P, c_int, STATUS),
    "TF_FunctionToFunctionDef": (None, P, P, STATUS),
    "TF_DeleteFunction": (None, P),
    # Operations
    "TF_NewOperation": (P, P, c_char_p, c_char_p),
    "TF_SetDevice": (None, P, c_char_p),
    "TF_AddInput": (None, P, Port),
    "TF_AddInputList": (None, P, P, c_int),
    "TF_AddControlInput": (None, P, P),
    "TF_SetAttrValueProto": (None, P, c_char_p, c_char_p, c_size_t, STATUS),
    "TF_FinishOperation": (P, P, STATUS),
    "TF_OperationName": (c_char_p, P),
    "TF_OperationOpType": (c_char_p, P),
    "TF_OperationDevice": (c_char_p, P),
    "TF_OperationNumOutputs": (c_int, P),
    "TF_OperationOutputType": (c_int, Port),
    "TF_OperationNumInputs": (c_int, P),
    "TF_OperationAllInputs": (None, P, P, c_int),
    "TF_OperationNumControlInputs": (c_int, P),
    "TF_OperationGetControlInputs": (c_int, P, P, c_int),
    "TF_OperationNumControlOutputs": (c_int, P),
    "TF_OperationGetControlOutputs": (c_int, P, P, c_int),
    "TF_OperationOutputNumConsumers": (c_int, Port),
    "TF_OperationOutputConsumers": (c_int, Port, P, c_int),
    "TF_OperationToNodeDef": (None, P, P, STATUS),
    # Sessions
    "TF_NewSessionOptions": (P,),
    "TF_DeleteSessionOptions": (None, P),
    "TF_SetTarget": (None, P, c_char_p),
    "TF_SetConfig": (None, P, c_char_p, c_size_t, STATUS),
    "TF_NewSession": (P, P, P, STATUS),
    "TF_LoadSessionFromSavedModel": (P, P, P, c_char_p, P, c_int, P, P, STATUS),
    "TF_SessionRun": (None, P, P, P, P, c_int, P, P, c_int, P, c_int, P, STATUS),
    "TF_CloseSession": (None, P, STATUS),
    "TF_DeleteSession": (None, P, STATUS),
    "TF_SessionListDevices": (P, P, STATUS),
    "TF_DeleteDeviceList": (None, P),
    "TF_DeviceListCount": (c_int, P),
    "TF_DeviceListName": (c_char_p, P, c_int, STATUS),
    "TF_DeviceListType": (c_char_p, P, c_int, STATUS),
    "TF_DeviceListMemoryBytes": (c_int64, P, c_int, STATUS),
    # Checkpoints
    "TF_NewCheckpointReader": (P, c_char_p, STATUS),
    "TF_DeleteCheckpointReader": (None, P),
    "TF_CheckpointReaderSize": (c_int, P),
    "TF_CheckpointReaderGetVariable": (c_char_p, P, c_int),
    "TF_CheckpointReaderGetVariableDataType": (c_int, P, c_char_p),
    "TF_CheckpointReaderGetVariableNumDims": (c_int, P, c_char_p),
    "TF_CheckpointReaderGetVariableShape": (None, P, c_char_p, P, c_int, STATUS),
    # Eager contexts
    "TFE_NewContextOptions": (P,),
    "TFE_DeleteContextOptions": (None, P),
    "TFE_ContextOptionsSetConfig": (None, P, c_char_p, c_size_t, STATUS),
    "TFE_NewContext": (P, P, STATUS),
    "TFE_DeleteContext": (None, P),
    "TFE_ContextListDevices": (P, P, STATUS),
    "TFE_ContextAddFunctionDef": (None, P, c_char_p, c_size_t, STATUS),
    # Eager executors
    "TFE_NewExecutor": (P, c_bool, c_bool, c_int),
    "TFE_DeleteExecutor": (None, P),
    "TFE_ExecutorWaitForAllPendingNodes": (None, P, STATUS),
    "TFE_ExecutorClearError": (None, P),
    "TFE_ContextGetExecutorForThread": (P, P),
    "TFE_ContextSetExecutorForThread": (None, P, P),
    # Tensor handles
    "TFE_NewTensorHandleFromTensor": (P, P, P, STATUS),
    "TFE_DeleteTensorHandle": (None, P),
    "TFE_TensorHandleNumDims": (c_int, P, STATUS),
    "TFE_TensorHandleDim": (c_int64, P, c_int, STATUS),
    "TFE_TensorHandleDeviceMemorySize": (c_size_t, P, STATUS),
    "TFE_TensorHandleDeviceName": (c_char_p, P, STATUS),
    "TFE_TensorHandleBackingDeviceName": (c_char_p, P, STATUS),
    "TFE_TensorHandleResolve": (P, P, STATUS),
    "TFE_TensorHandleCopyToDevice": (P, P, P, c_char_p, STATUS),
    # Eager ops
    "TFE_NewOp": (P, P, c_char_p, STATUS),
    "TFE_DeleteOp": (None, P),
    "TFE_OpSetDevice": (None, P, c_char_p, STATUS),
    "TFE_OpAddInput": (None, P, P, STATUS),
    "TFE_OpSetAttrValueProto": (None, P, c_char_p, c_char_p, c_size_t, STATUS),
    "TFE_OpSetCancellationManager": (None, P, P, STATUS),
    "TFE_Execute": (None, P, P, P, STATUS),
    # Cancellation
    "TFE_NewCancellationManager": (P,),
    "TFE_CancellationManagerStartCancel": (None, P),
    "TFE_CancellationManagerIsCancelled": (c_bool, P),
    "TFE_DeleteCancellationManager": (None, P),
}


OLDEST_VERSION = (2, 16)

_REMEDY = (
    "Install TensorFlow with `pip install 'tensorflow-cpu>=2.16'` (aiotf's `cpu` extra; the package is "
    "`tensorflow` on Arm, macOS and Windows), or set AIOTF_LIBRARY to the path of a libtensorflow."
)


def open_library() -> ctypes.CDLL:
    # Read once, as the library loads. Errors still show.
    log_level = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    quiet = log_level in ("1", "2", "3") and "tensorflow" not in sys.modules
    path = _locate()
    try:
        with without_load_notice() if quiet else contextlib.nullcontext():
            preload(path)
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
    if quiet:
        set_abseil_log_level(library, int(log_level))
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
    return next((str(found) for found in map(library_in, folders) if found), None)


__all__: list[str] = []

_library: ctypes.CDLL | None = None
_loading = threading.Lock()


def load() -> ctypes.CDLL:
    """Load the library if need be. The first call takes about half a second."""
    global _library
    refuse_in_unsafe_child()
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


# Giving up the GIL costs a hand-over, so `with_gil` keeps it: only for calls that take no lock and no time.
with_gil: Final[Any] = _Functions(ctypes.PYFUNCTYPE)
without_gil: Final[Any] = _Functions(ctypes.CFUNCTYPE)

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
        self.pointer: int = with_gil.TF_NewStatus()
        weakref.finalize(self, defer, functools.partial(with_gil.TF_DeleteStatus, self.pointer)).atexit = False


_thread = threading.local()


def thread_status() -> int:
    """This thread's TF_Status. It is OK between calls, as `check` resets it."""
    try:
        status: _Status = _thread.status
    except AttributeError:
        status = _thread.status = _Status()
    return status.pointer


def check(status: int, context: str = "") -> None:
    code = with_gil.TF_GetCode(status)
    if code:
        message = with_gil.TF_Message(status).decode(errors="replace").strip()
        with_gil.TF_SetStatus(status, 0, b"")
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
        if self.pointer:
            defer(self.free)


class BorrowedBuffer:
    """A TF_Buffer over Python bytes, to pass as an argument."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._buffer = Buffer(ctypes.cast(data, ctypes.c_void_p), len(data), None)  # type: ignore[arg-type]
        self._as_parameter_ = ctypes.addressof(self._buffer)


def new_buffer() -> Handle:
    return Handle("buffer", with_gil.TF_NewBuffer(), without_gil.TF_DeleteBuffer)


def buffer_bytes(pointer: int) -> bytes:
    buffer = Buffer.from_address(pointer)
    return bytes(bytes_at(buffer.data, buffer.length))


def call_for_bytes(function: Callable[..., Any], *args: Any, context: str = "") -> bytes:
    """Call a function whose last arguments are a buffer to fill and a status."""
    with new_buffer() as buffer:
        call(function, *args, buffer, context=context)
        return buffer_bytes(buffer)


@reset_in_child
def _unbind_functions() -> None:
    global _loading
    _loading = threading.Lock()
    # The next call goes through `load`, which refuses it or starts the background threads anew.
    with_gil.unbind()
    without_gil.unbind()
