"""The nodes of a graph and their outputs.

Both are light views that hold their graph. The graph holds none of them, so it is freed as soon as it is dropped.
"""

import ctypes
from typing import TYPE_CHECKING

from aiotf._dtypes import DType, Shape, from_native
from aiotf._prototypes import Port
from aiotf.native import blocking, call, call_for_bytes, quick

if TYPE_CHECKING:
    from aiotf._graph import Graph


class Operation:
    """A node of a graph. Get one from `graph["name"]`."""

    __slots__ = ("_graph", "_name", "_pointer")

    def __init__(self, graph: "Graph", pointer: int) -> None:
        self._graph = graph
        self._pointer = pointer
        self._name: str = quick.TF_OperationName(pointer).decode()

    @property
    def graph(self) -> "Graph":
        return self._graph

    @property
    def name(self) -> str:
        return self._name

    @property
    def type(self) -> str:
        return str(quick.TF_OperationOpType(self._pointer).decode())

    @property
    def device(self) -> str:
        """The device that was asked for, or ""."""
        return str(quick.TF_OperationDevice(self._pointer).decode())

    @property
    def inputs(self) -> tuple["Output", ...]:
        ports = (Port * quick.TF_OperationNumInputs(self._pointer))()
        quick.TF_OperationAllInputs(self._pointer, ports, len(ports))
        return tuple(Output(Operation(self._graph, port.operation), port.index) for port in ports if port.operation)

    @property
    def outputs(self) -> tuple["Output", ...]:
        return tuple(Output(self, index) for index in range(quick.TF_OperationNumOutputs(self._pointer)))

    @property
    def control_inputs(self) -> tuple["Operation", ...]:
        pointers = (ctypes.c_void_p * quick.TF_OperationNumControlInputs(self._pointer))()
        quick.TF_OperationGetControlInputs(self._pointer, pointers, len(pointers))
        return tuple(Operation(self._graph, pointer) for pointer in pointers)

    def to_node_def(self) -> bytes:
        """The serialized NodeDef."""
        return call_for_bytes(blocking.TF_OperationToNodeDef, self._pointer)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operation) and other._pointer == self._pointer

    def __hash__(self) -> int:
        return hash(self._pointer)

    def __repr__(self) -> str:
        return f"<aiotf.Operation {self._name!r} type={self.type}>"


class Output:
    """One output of an operation: a tensor to fetch, feed or build on. Get one from `graph["name:0"]`."""

    __slots__ = ("_index", "_op")

    def __init__(self, op: Operation, index: int) -> None:
        self._op = op
        self._index = index

    @property
    def graph(self) -> "Graph":
        return self._op._graph

    @property
    def op(self) -> Operation:
        return self._op

    @property
    def index(self) -> int:
        return self._index

    @property
    def name(self) -> str:
        return f"{self._op._name}:{self._index}"

    @property
    def dtype(self) -> DType:
        return from_native(quick.TF_OperationOutputType(self._port), repr(self.name))

    @property
    def shape(self) -> Shape:
        """The static shape, with None for an unknown size. None if even the rank is unknown."""
        graph = self._op._graph
        key = (self._op._pointer, self._index)
        if key not in graph._shapes:
            rank = call(blocking.TF_GraphGetTensorNumDims, graph._pointer, self._port)
            sizes = (ctypes.c_int64 * max(rank, 0))()
            if rank > 0:
                call(blocking.TF_GraphGetTensorShape, graph._pointer, self._port, sizes, rank)
            graph._shapes[key] = None if rank < 0 else tuple(None if size < 0 else size for size in sizes)
        return graph._shapes[key]

    @property
    def _port(self) -> Port:
        return Port(self._op._pointer, self._index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Output) and other._op == self._op and other._index == self._index

    def __hash__(self) -> int:
        return hash((self._op._pointer, self._index))

    def __repr__(self) -> str:
        return f"<aiotf.Output {self.name!r} dtype={self.dtype} shape={self.shape}>"
