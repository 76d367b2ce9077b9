"""A tensor that can change."""

from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from aiotf._eager.tensor import Tensor
from aiotf._values.dtypes import DType

# (op, inputs, attributes, device, timeout) -> the op's result
Run = Callable[[Any, tuple[Any, ...], dict[str, Any], Any, float | None], Awaitable[Any]]


class Variable:
    """Storage of a fixed dtype and shape. It is freed when it is dropped, or when its context closes.

    As an op's input it stands for its handle where the op takes a resource, and for its value elsewhere.
    """

    __slots__ = ("__weakref__", "_dtype", "_handle", "_run", "_shape")

    def __init__(self, handle: Tensor, dtype: DType, shape: tuple[int, ...], run: Run) -> None:
        handle._uses = {}
        handle._holds, handle._held_shape = dtype, shape
        self._handle = handle
        self._dtype = dtype
        self._shape = shape
        self._run = run

    @property
    def dtype(self) -> DType:
        """The element type of the value."""
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value, which no assignment can change."""
        return self._shape

    @property
    def device(self) -> str:
        """The full name of the device that holds the value."""
        return self._handle.device

    @property
    def handle(self) -> Tensor:
        """The resource tensor, for an input that takes any dtype and would otherwise get the value."""
        return self._handle

    async def read(self, *, timeout: float | None = None) -> Tensor:
        """The present value, which later assignments leave as it is."""
        value: Tensor = await self._run("ReadVariableOp", (self,), {"dtype": self._dtype}, None, timeout)
        return value

    async def assign(self, value: Any, *, timeout: float | None = None) -> None:
        """Replace the value with `value`, which must have the variable's shape."""
        await self._run("AssignVariableOp", (self, value), {}, None, timeout)

    async def assign_add(self, value: Any, *, timeout: float | None = None) -> None:
        """Add `value`, which must have the variable's shape."""
        await self._run("AssignAddVariableOp", (self, value), {}, None, timeout)

    async def assign_sub(self, value: Any, *, timeout: float | None = None) -> None:
        """Subtract `value`, which must have the variable's shape."""
        await self._run("AssignSubVariableOp", (self, value), {}, None, timeout)

    def __repr__(self) -> str:
        return f"<aiotf.eager.Variable {self._dtype} {list(self._shape)} on {self.device.rpartition('/device:')[2]}>"

    def __array__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TypeError("A variable's value must be awaited: use `await variable.read()`, then `numpy()`.")

    def __bool__(self) -> NoReturn:
        self.__array__()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A variable cannot be copied or pickled. For a copy, use `await ctx.variable(variable)`.")
