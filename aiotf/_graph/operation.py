"""The nodes of a graph and their outputs.

Both are light views that keep their graph alive. `==` compares identity and builds no op, so either can be a key.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from aiotf._graph.store import Store
from aiotf._ops.attrs import decode_attr
from aiotf._ops.hidden import is_hidden
from aiotf._values import protos
from aiotf._values.dtypes import DType, Shape, from_native
from aiotf.errors import UnimplementedError
from aiotf.native import Port, call, call_for_bytes, with_gil, without_gil

_Binary = Callable[[Any, Any], "Output"]

# Integers are divided as the narrowest float that holds them, as in TensorFlow's Python.
_QUOTIENT_DTYPES = {
    **dict.fromkeys((DType.int8, DType.uint8, DType.int16, DType.uint16), DType.float32),
    **dict.fromkeys((DType.int32, DType.uint32, DType.int64, DType.uint64), DType.float64),
}
_REAL_DTYPES = {DType.complex64: DType.float32, DType.complex128: DType.float64}


class Operation:
    """A node of a graph. Get one from `graph["name"]`."""

    __slots__ = ("_graph", "_name", "_pointer", "_store")

    def __init__(self, store: Store, pointer: int) -> None:
        self._store = store
        self._graph = store.owner()
        self._pointer = pointer
        self._name: str = with_gil.TF_OperationName(pointer).decode()

    @property
    def graph(self) -> Any:
        """The `Graph` that it was added through."""
        return self._graph

    @property
    def name(self) -> str:
        """The name, with its scopes, as in "layer/add". It is unique in the graph."""
        return self._name

    @property
    def type(self) -> str:
        """The registered op, such as "MatMul", or the name of the function that it calls."""
        return str(with_gil.TF_OperationOpType(self._pointer).decode())

    @property
    def device(self) -> str:
        """The device that was asked for, or ""."""
        return str(with_gil.TF_OperationDevice(self._pointer).decode())

    @property
    def inputs(self) -> tuple["Output", ...]:
        """The tensors that it takes, in OpDef order, with lists flattened."""
        found = (Port * with_gil.TF_OperationNumInputs(self._pointer))()
        with_gil.TF_OperationAllInputs(self._pointer, found, len(found))
        return tuple(Output(Operation(self._store, port.operation), port.index) for port in found if port.operation)

    @property
    def outputs(self) -> tuple["Output", ...]:
        """The tensors that it makes, in OpDef order, with lists flattened."""
        return tuple(Output(self, index) for index in range(with_gil.TF_OperationNumOutputs(self._pointer)))

    @property
    def control_inputs(self) -> tuple["Operation", ...]:
        """The operations that must finish before this one starts, though it takes no tensor from them."""
        pointers = (ctypes.c_void_p * with_gil.TF_OperationNumControlInputs(self._pointer))()
        with_gil.TF_OperationGetControlInputs(self._pointer, pointers, len(pointers))
        return tuple(Operation(self._store, pointer) for pointer in pointers)

    @property
    def control_outputs(self) -> tuple["Operation", ...]:
        """The operations that have this one as a control input, sorted by name."""
        with self._store.lock:
            pointers = (ctypes.c_void_p * with_gil.TF_OperationNumControlOutputs(self._pointer))()
            with_gil.TF_OperationGetControlOutputs(self._pointer, pointers, len(pointers))
        return _visible(self._store, pointers)

    @property
    def attrs(self) -> dict[str, Any]:
        """Every attribute, defaults included, as a value that `Graph.op` takes."""
        attrs = protos.NodeDef.FromString(self.to_node_def()).attr
        find = self._store.find_function
        return {
            key: decode_attr(attrs[key], f"Attribute {key!r} of {self._name!r}", lambda f: find(f) or f)
            for key in sorted(attrs)
        }

    def to_node_def(self) -> bytes:
        """The serialized NodeDef."""
        return call_for_bytes(without_gil.TF_OperationToNodeDef, self._pointer)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operation) and other._pointer == self._pointer

    def __hash__(self) -> int:
        return hash(self._pointer)

    def __repr__(self) -> str:
        device = f" device={self.device!r}" if self.device else ""
        return f"<aiotf.Operation {self._name!r} type={self.type}{device}>"


def _apply(tensor: Any, op_type: str, *operands: Any, **attrs: Any) -> "Output":
    result: Output = tensor.graph.op(op_type, *operands, **attrs)
    return result


def _both_ways(build: Callable[[Any, Any, Any], "Output"]) -> tuple[_Binary, _Binary]:
    """An operator and its reflection, from a function of the tensor, the left operand and the right."""
    return (lambda self, other: build(self, self, other)), (lambda self, other: build(self, other, self))


def _binary(op_type: str, **for_dtype: str) -> tuple[_Binary, _Binary]:
    return _both_ways(lambda self, left, right: _apply(self, for_dtype.get(self.dtype.name, op_type), left, right))


def _divide(tensor: Any, *operands: Any) -> "Output":
    dtype = tensor.dtype
    if dtype in _QUOTIENT_DTYPES and all(x.dtype is dtype for x in operands if isinstance(x, Output)):
        cast = _QUOTIENT_DTYPES[dtype]
        operands = tuple(_apply(x, "Cast", x, DstT=cast) if isinstance(x, Output) else x for x in operands)
    return _apply(tensor, "RealDiv", *operands)


def _multiply_matrices(tensor: Any, *operands: Any) -> "Output":
    shapes = [x.shape if hasattr(x, "shape") else np.asarray(x, object).shape for x in operands]
    plain = all(shape is not None and len(shape) <= 2 for shape in shapes)
    return _apply(tensor, "MatMul" if plain else "BatchMatMulV2", *operands)


class Output:
    """One output of an operation: a tensor to fetch, feed or build on. Get one from `graph["name:0"]`."""

    __slots__ = ("_dtype", "_index", "_op")

    def __init__(self, op: Operation, index: int, dtype: DType | None = None) -> None:
        self._op = op
        self._dtype = dtype
        self._index = index

    @property
    def graph(self) -> Any:
        """The `Graph` that it was added through."""
        return self._op._graph

    @property
    def op(self) -> Operation:
        """The operation that makes this tensor."""
        return self._op

    @property
    def index(self) -> int:
        """The position of this tensor among its operation's outputs."""
        return self._index

    @property
    def name(self) -> str:
        """The operation's name and the index, as in "add:0". A session takes it in place of the tensor."""
        return f"{self._op._name}:{self._index}"

    @property
    def dtype(self) -> DType:
        """The element type. Raises `UnimplementedError` for one that aiotf lacks, such as an 8-bit float."""
        if self._dtype is None:
            self._dtype = from_native(with_gil.TF_OperationOutputType(self._port), repr(self.name))
        return self._dtype

    @property
    def shape(self) -> Shape:
        """The static shape, with None for an unknown size. None if even the rank is unknown."""
        store = self._store
        key = (self._op._pointer, self._index)
        if key not in store.shapes:
            rank = call(without_gil.TF_GraphGetTensorNumDims, store.pointer, self._port)
            sizes = (ctypes.c_int64 * max(rank, 0))()
            if rank > 0:
                call(without_gil.TF_GraphGetTensorShape, store.pointer, self._port, sizes, rank)
            store.shapes[key] = None if rank < 0 else tuple(None if size < 0 else size for size in sizes)
        return store.shapes[key]

    @property
    def consumers(self) -> tuple[Operation, ...]:
        """The operations that take this as an input, each once, sorted by name."""
        store = self._store
        with store.lock:
            found = (Port * with_gil.TF_OperationOutputNumConsumers(self._port))()
            with_gil.TF_OperationOutputConsumers(self._port, found, len(found))
        return _visible(store, (port.operation for port in found))

    @property
    def _store(self) -> Store:
        return self._op._store

    @property
    def _port(self) -> Port:
        return Port(self._op._pointer, self._index)

    def _as_resource(self) -> "Output":
        """The tensor to pass for an input of dtype resource. A variable gives its handle."""
        return self

    def _in_body(self) -> "Output":
        """The tensor to use inside a loop or a branch. A variable gives a new read."""
        return self

    __array_ufunc__ = None  # so that NumPy leaves `array + tensor` to `__radd__`

    __add__, __radd__ = _binary("AddV2", string="Add")
    __sub__, __rsub__ = _binary("Sub")
    __mul__, __rmul__ = _binary("Mul")
    __truediv__, __rtruediv__ = _both_ways(_divide)
    __floordiv__, __rfloordiv__ = _binary("FloorDiv")
    __mod__, __rmod__ = _binary("FloorMod")
    __pow__, __rpow__ = _binary("Pow")
    __matmul__, __rmatmul__ = _both_ways(_multiply_matrices)
    __and__, __rand__ = _binary("BitwiseAnd", bool="LogicalAnd")
    __or__, __ror__ = _binary("BitwiseOr", bool="LogicalOr")
    __xor__, __rxor__ = _binary("BitwiseXor", bool="NotEqual")
    __lt__ = _binary("Less")[0]
    __le__ = _binary("LessEqual")[0]
    __gt__ = _binary("Greater")[0]
    __ge__ = _binary("GreaterEqual")[0]

    def __neg__(self) -> "Output":
        return _apply(self, "Neg", self)

    def __abs__(self) -> "Output":
        real = _REAL_DTYPES.get(self.dtype)
        return _apply(self, "ComplexAbs", self, Tout=real) if real else _apply(self, "Abs", self)

    def __invert__(self) -> "Output":
        return _apply(self, "LogicalNot" if self.dtype is DType.bool else "Invert", self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self.name!r} has no value until a session runs it, so it is neither true nor false. "
            "Use graph.cond, graph.while_loop, or the operators &, | and ~."
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Output) and other._op == self._op and other._index == self._index

    def __hash__(self) -> int:
        return hash((self._op._pointer, self._index))

    def __repr__(self) -> str:
        try:
            dtype = str(self.dtype)
        except UnimplementedError:
            dtype = "unsupported"
        return f"<aiotf.{type(self).__name__} {self.name!r} dtype={dtype} shape={self.shape}>"


def ports(outputs: Sequence[Output]) -> "ctypes.Array[Port]":
    return (Port * len(outputs))(*[output._port for output in outputs])


def _visible(store: Store, pointers: Iterable[int]) -> tuple[Operation, ...]:
    operations = sorted((Operation(store, pointer) for pointer in set(pointers)), key=lambda found: found.name)
    return tuple(operation for operation in operations if not is_hidden(operation.name))
