"""The nodes and values of a draft. Passes read them here, and change them only through `Draft`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from aiotf._ops.attrs import decode_attr
from aiotf._values.dtypes import Array, DType, Shape
from aiotf._values.tensors import array_from_proto

_READABLE = frozenset({DType.float32, DType.int32, DType.int64, DType.bool})


class Value:
    """One output of a node. It never changes what it computes, so what is known of it stays true."""

    __slots__ = ("array", "claim", "dtype", "port", "producer", "users")

    def __init__(self, producer: "Node", port: int, dtype: int) -> None:
        self.producer = producer
        self.port = port
        self.dtype = dtype
        self.users: list[Node] = []  # once for each input that it is. The draft's caller is a user of each fetch.
        # The shape that the model's file gives. It may come from `set_shape`, which no run checks.
        self.claim: Shape = None
        self.array: Array | None = None  # of a constant that a pass made, or that `constant` has decoded

    @property
    def shape(self) -> Shape:
        """The proven shape: it holds in every run whose feeds have the signature's shapes."""
        return self.producer.prove_shape(self)

    @property
    def rank(self) -> int | None:
        return None if (shape := self.shape) is None else len(shape)

    def size(self, axis: int) -> int | None:
        """The proven size of one axis."""
        shape = self.shape or ()
        return shape[axis] if -len(shape) <= axis < len(shape) else None

    @property
    def is_constant(self) -> bool:
        """A constant that waits for a node is not one: it may be in a loop, or in a branch that is not taken."""
        return self.producer.op == "Const" and not self.producer.waits

    @property
    def constant(self) -> Array | None:
        """The value of a constant of float32, int32, int64 or bool. Do not write to it."""
        if self.array is None and self.is_constant and self.dtype in _READABLE:
            self.array = array_from_proto(self.producer.attrs["value"].tensor, f"The constant {self.producer.name!r}")
        return self.array

    @property
    def sole_user(self) -> "Node | None":
        """The node that takes this value, if nothing else takes it or waits for its producer."""
        return self.users[0] if len(self.users) == 1 and not self.producer.waiters else None

    def __str__(self) -> str:
        return f"{self.producer.name}:{self.port}" if self.port else self.producer.name


class Node:
    """An op. `attrs` has an AttrValue for each of its attributes, those with defaults too."""

    def __init__(self, name: str, op: str, attrs: dict[str, Any], prove_shape: Callable[[Value], Shape]) -> None:
        self.name = name
        self.op = op
        self.attrs = attrs
        self.prove_shape = prove_shape
        self.device = ""
        self.layer = name  # the name of the model's node whose work this one does
        self.is_shared = False  # the optimized signature uses the model's own node: an input, resource or constant
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.waits: list[Node] = []  # its control inputs
        self.waiters: list[Node] = []

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def attr(self, key: str, default: Any = None) -> Any:
        """An attribute as a Python value, such as "SAME" or [1, 2, 2, 1]. A function is given by its name."""
        return decode_attr(self.attrs[key], key) if key in self.attrs else default

    @property
    def is_used(self) -> bool:
        return bool(self.waiters) or any(value.users for value in self.outputs)

    @property
    def is_new(self) -> bool:
        """Whether a pass made it."""
        return self.layer != self.name

    @property
    def is_plain_float(self) -> bool:
        """Whether it computes with float32, and waits for nothing but its operands."""
        return "T" in self.attrs and self.attrs["T"].type == DType.float32 and not self.waits

    @property
    def is_channels_last(self) -> bool:
        return "data_format" not in self.attrs or bool(self.attrs["data_format"].s.endswith(b"C"))

    def needs(self) -> list["Node"]:
        return [*(value.producer for value in self.inputs), *self.waits]

    def __repr__(self) -> str:
        return f"{self.op} {self.name!r}"


def tensor_types(arguments: Sequence[Any], attrs: Mapping[str, Any]) -> Iterator[tuple[Any, list[int]]]:
    """Each input or output of an OpDef, with the type of each tensor in it. Only a list has more or fewer than one."""
    for argument in arguments:
        if argument.type_list_attr:
            yield argument, list(attrs[argument.type_list_attr].list.type)
        else:
            count = attrs[argument.number_attr].i if argument.number_attr else 1
            yield argument, [argument.type or attrs[argument.type_attr].type] * count
