"""A GraphDef as messages that a pass can look up by name and change."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from aiotf._values import protos


@dataclass
class Program:
    """NodeDefs and FunctionDefs, each under its own name."""

    nodes: dict[str, Any] = field(default_factory=dict)
    functions: dict[str, Any] = field(default_factory=dict)
    versions: bytes = b""  # the GraphDef's VersionDef, which says how old a TensorFlow wrote it

    @classmethod
    def parse(cls, graph_def: bytes) -> "Program":
        message = protos.GraphDef.FromString(graph_def)
        nodes = map(protos.NodeDef.FromString, message.node)
        functions = map(protos.FunctionDef.FromString, message.library.function)
        return cls(
            {node.name: node for node in nodes},
            {function.signature.name: function for function in functions},
            message.versions,
        )

    def serialize(self) -> bytes:
        message = protos.GraphDef(node=[node.SerializeToString() for node in self.nodes.values()])
        message.library.function.extend(function.SerializeToString() for function in self.functions.values())
        message.versions = self.versions
        return bytes(message.SerializeToString())

    def all_nodes(self) -> Iterator[Any]:
        """The graph's own nodes, and then those of its functions."""
        yield from self.nodes.values()
        for function in self.functions.values():
            yield from function.node_def


def describe(node: Any) -> str:
    """How a message names a node, after "the" or "its"."""
    return f"op {node.op} {node.name!r}"


def new_node(name: str, op: str, inputs: Iterable[str] = (), device: str = "", **attrs: Any) -> Any:
    """A NodeDef. Each attribute is an AttrValue or its fields, as in `T={"type": 1}`."""
    # protobuf 4 takes a dict for a field's message, but not for a map's.
    values = {key: protos.AttrValue(**value) if isinstance(value, dict) else value for key, value in attrs.items()}
    return protos.NodeDef(name=name, op=op, input=inputs, device=device, attr=values)


def copy_of(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


class FreshNames:
    """Gives out names that are not in `taken`, each once."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._numbers: dict[str, int] = {}

    def __call__(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            number = self._numbers[wanted] = self._numbers.get(wanted, 0) + 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name
