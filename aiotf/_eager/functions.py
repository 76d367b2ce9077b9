"""The graph functions that an eager context knows."""

import threading
from collections.abc import Mapping
from typing import Any

from aiotf._ops.function import Function
from aiotf._ops.registry import registered_ops
from aiotf._program.calls import function_attrs
from aiotf._values import protos
from aiotf.native import call, without_gil


class FunctionTable:
    """A context has one namespace for ops and functions, so a function whose name is taken gets another."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._definitions: dict[str, bytes] = {}
        self._known: dict[Function, tuple[str, set[str]]] = {}

    def register(self, context: int, function: Function) -> tuple[str, set[str]]:
        """The function's name in this context, and the types of the ops that it runs."""
        with self._lock:
            known = self._known.get(function)
            if known is None:
                known = self._known[function] = self._add(context, function)
            return known

    def _add(self, context: int, function: Function) -> tuple[str, set[str]]:
        library = function._definitions
        names = {name: name for name in library}
        if any(name in registered_ops() or self._definitions.get(name, data) != data for name, data in library.items()):
            number = len(self._known)
            while any(f"{name}_{number}" in self._definitions for name in library):
                number += 1
            names = {name: f"{name}_{number}" for name in library}
        for name, data in library.items():
            if names[name] != name:
                data = _renamed(protos.FunctionDef.FromString(data), names)
            if names[name] not in self._definitions:
                call(without_gil.TFE_ContextAddFunctionDef, context, data, len(data), context=f"The function {name!r}")
                self._definitions[names[name]] = data
        return names[function.name], {node.op for node in function._nodes()}


def _renamed(definition: Any, names: Mapping[str, str]) -> bytes:
    definition.signature.name = names[definition.signature.name]
    for node in definition.node_def:
        if node.op not in registered_ops():
            node.op = names.get(node.op, node.op)
        for called in function_attrs(node):
            called.name = names.get(called.name, called.name)
    return bytes(definition.SerializeToString())
