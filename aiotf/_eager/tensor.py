"""A value that an eager context holds."""

from collections.abc import Callable
from typing import Any, NoReturn

from aiotf._core.job import Job
from aiotf._core.wakeup import wait
from aiotf._eager.context import ARBITRARY, LARGE, SMALL, TINY, NativeContext
from aiotf._eager.pending import FINISHED, ParkedJob, Pending
from aiotf._ops.attrs import Constant
from aiotf._values.devices import Device
from aiotf._values.dtypes import OPAQUE, Array, DType
from aiotf._values.tensors import adopt_tensor, delete_tensor, new_tensor, read_tensor, require_readable
from aiotf.errors import InvalidArgumentError
from aiotf.native import call, check, with_gil, without_gil

_TINY_BYTES = 128  # so that even an outer product is too little for TensorFlow to share among threads
_SMALL_BYTES = 1 << 16
_STRING = DType.string


class Tensor:
    """An immutable value on a device, which in async mode may not be computed yet.

    It is freed when it is dropped, or when its context closes.
    """

    __slots__ = (
        "__weakref__",
        "_dtype",
        "_held_shape",
        "_holds",
        "_op",
        "_placement",
        "_pointer",
        "_runtime",
        "_size_class",
        "_uses",
    )

    def __init__(self, runtime: NativeContext, dtype: DType, op: Pending | None = None) -> None:
        self._pointer = 0
        self._runtime = runtime
        self._dtype = dtype
        self._op = op  # while that is unfinished, and for good if it failed
        self._size_class = ARBITRARY if dtype in OPAQUE else LARGE
        self._placement: tuple[str, str]
        # For a variable's handle: the last op of each queue that takes it.
        self._uses: dict[object, Pending] | None = None
        self._holds: DType | None = None  # and the dtype of its value, if known
        self._held_shape: tuple[int, ...]  # set only for the handle of a `Variable`

    @property
    def dtype(self) -> DType:
        """The element type, which is known even while the tensor is pending."""
        return self._dtype

    @property
    def device(self) -> str:
        """The full name of the device whose op made the tensor."""
        return self._placement[0]

    @property
    def backing_device(self) -> str:
        """The full name of the device whose memory holds it. A shape, for one, is always on the first CPU."""
        return self._placement[1]

    async def shape(self, *, timeout: float | None = None) -> tuple[int, ...]:
        """The shape, once the tensor is computed."""
        shape: tuple[int, ...] = await self._when_ready(timeout, self._read_shape)
        return shape

    async def numpy(self, *, timeout: float | None = None) -> Array:
        """A copy of the value, once it is computed."""
        array: Array = await self._when_ready(timeout, self._read_value)
        return array

    async def to(self, device: str | Device, *, timeout: float | None = None) -> "Tensor":
        """A copy on `device`, once the tensor is computed."""
        copy: Tensor = await self._when_ready(timeout, lambda: self._copy_to(device))
        return copy

    def __repr__(self) -> str:
        op = self._op
        state = "" if op is None else " pending" if op.failure is None else " failed"
        state = " closed" if self._runtime.lifetime.closing else state
        return f"<aiotf.eager.Tensor {self._dtype} on {self.device.rpartition('/device:')[2]}{state}>"

    def __array__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TypeError("An eager tensor's value must be awaited: use `await tensor.numpy()`.")

    def __bool__(self) -> NoReturn:
        self.__array__()

    def __copy__(self) -> "Tensor":
        return self  # a second object would free the same handle

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("An eager tensor cannot be pickled. Pickle `await tensor.numpy()` instead.")

    def __del__(self) -> None:
        if self._pointer:
            self._runtime.drop(self._pointer, self._size_class)

    async def _when_ready(self, timeout: float | None, read: Callable[[], Any]) -> Any:
        runtime, op = self._runtime, self._op
        job = ParkedJob(
            runtime.pool, runtime.lifetime, [] if op is None else [(op, FINISHED)], _unless_failed, op, read
        )
        value = await wait(job, timeout)
        # Here, so that a cancelled read does not count as a report.
        if op is not None and op.failure is not None:
            raise op.failure.report()
        return value

    # The rest runs on workers.

    def _own(self, pointer: int, status: int) -> None:
        runtime = self._runtime
        runtime.adopt(pointer)
        self._placement = runtime.sole_placement or (
            with_gil.TFE_TensorHandleDeviceName(pointer, status).decode(),
            with_gil.TFE_TensorHandleBackingDeviceName(pointer, status).decode(),
        )
        self._pointer = pointer

    def _measure(self, status: int, functions: Any = with_gil) -> None:
        """This waits until the tensor is computed, and raises the error of its op."""
        # A view's size says nothing, and measuring the others would visit every element.
        if self._size_class > LARGE or self._dtype is _STRING:
            call(functions.TFE_TensorHandleNumDims, self._pointer)
            return
        size = functions.TFE_TensorHandleDeviceMemorySize(self._pointer, status)
        if size:
            self._size_class = TINY if size <= _TINY_BYTES else SMALL if size <= _SMALL_BYTES else LARGE
        else:
            check(status)
            self._size_class = SMALL  # an empty tensor can have huge dimensions, and so make an op's output huge

    def _require_usable(self, runtime: NativeContext) -> None:
        if self._runtime is not runtime:
            if self._runtime.lifetime.closing:
                raise self._runtime.lifetime.refusal()
            raise InvalidArgumentError(f"{self!r} belongs to another eager context. Pass `await tensor.numpy()`.")
        op = self._op
        if op is not None and op.failure is not None:
            raise op.failure.error()

    def _read_shape(self) -> tuple[int, ...]:
        rank = call(with_gil.TFE_TensorHandleNumDims, self._pointer)
        return tuple(call(with_gil.TFE_TensorHandleDim, self._pointer, axis) for axis in range(rank))

    def _read_value(self) -> Array:
        require_readable(self._dtype, "This")
        tensor = adopt_tensor(call(without_gil.TFE_TensorHandleResolve, self._pointer))
        try:
            return read_tensor(tensor, "The tensor")
        finally:
            delete_tensor(tensor)

    def _copy_to(self, device: Any) -> "Tensor":
        runtime = self._runtime
        name = runtime.device_name(device)
        pointer = call(without_gil.TFE_TensorHandleCopyToDevice, self._pointer, runtime.pointer, name.encode())
        copy = _computed(runtime, self._dtype, pointer)
        copy._holds = self._holds
        return copy


def _unless_failed(job: Job, op: Pending | None, read: Callable[[], Any]) -> Any:
    return read() if op is None or op.failure is None else None


def _computed(runtime: NativeContext, dtype: DType, pointer: int) -> Tensor:
    tensor = Tensor(runtime, dtype)
    call(tensor._own, pointer)
    call(tensor._measure)
    return tensor


def from_constant(runtime: NativeContext, constant: Constant, label: str) -> Tensor:
    """On a worker: a tensor on the host, with a copy of the value."""
    native = new_tensor(constant.array, constant.dtype, label)
    try:
        return _computed(runtime, constant.dtype, call(with_gil.TFE_NewTensorHandleFromTensor, runtime.pointer, native))
    finally:
        delete_tensor(native)
