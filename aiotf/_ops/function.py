"""A graph function, as plain data that any graph or eager context can register."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from aiotf._ops.registry import OpSpec
from aiotf._values import protos


class Function:
    """Many ops that run as one. Get one from `Graph.to_function`. It is immutable, and holds nothing native."""

    __slots__ = ("_definitions", "_spec")

    def __init__(self, name: str, library: Mapping[str, bytes]) -> None:
        """`library` has its serialized FunctionDef, after those of the functions that it calls, by name."""
        self._definitions: Mapping[str, bytes] = MappingProxyType(dict(library))
        # Its signature, which `bind` takes like any op's.
        self._spec = OpSpec(protos.FunctionDef.FromString(library[name]).signature)

    @property
    def name(self) -> str:
        """The name under which graphs and eager contexts register it."""
        return self._spec.name

    def _parsed(self) -> Any:
        return protos.FunctionDef.FromString(self._definitions[self.name])

    def _nodes(self) -> Iterator[Any]:
        """Its NodeDefs, and those of the functions that it calls."""
        for definition in self._definitions.values():
            yield from protos.FunctionDef.FromString(definition).node_def

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and other.name == self.name and other._definitions == self._definitions

    def __hash__(self) -> int:
        return hash(self._definitions[self._spec.name])

    def __reduce__(self) -> Any:
        return Function, (self.name, dict(self._definitions))

    def __repr__(self) -> str:
        inputs = ", ".join(f"{arg.name}: {arg.dtype or arg.type_attr}" for arg in self._spec.inputs)
        outputs = ", ".join(str(arg.dtype or arg.type_attr) for arg in self._spec.outputs)
        return f"<aiotf.Function {self.name}({inputs}) -> ({outputs})>"
