"""The state under a `Graph`: the TF_Graph, its lock, its names and its functions."""

import ctypes
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from aiotf._core.fork import note_new_graph
from aiotf._graph.names import Names
from aiotf._ops.function import Function
from aiotf._program.calls import functions_called_by
from aiotf._values import protos
from aiotf._values.dtypes import Shape
from aiotf.native import Handle, call, call_for_bytes, without_gil


class Store:
    """Operations refer to their store, so it knows them only by address. A cycle would delay freeing the graph."""

    def __init__(self, owner: Callable[[], Any] = lambda: None) -> None:
        # A weak reference to the `Graph` that users know this store's operations by. A private store has none.
        self.owner = owner
        self._handle = Handle("graph", without_gil.TF_NewGraph(), without_gil.TF_DeleteGraph)
        note_new_graph()
        self.pointer = self._handle.pointer
        # Held to add nodes, and to read what adding one changes: sessions add hidden nodes from their workers.
        self.lock = threading.RLock()
        self.names = Names(self.pointer)
        # Cached, because TensorFlow makes a read of a graph wait for a session's first run of it.
        self.addresses: dict[str, int] = {}
        self.shapes: dict[tuple[int, int], Shape] = {}
        self.initializers: list[int] = []
        self.hidden: dict[Hashable, list[int]] = {}
        # The open sessions, by address, that would fail if a node were added.
        self.static_sessions: set[int] = set()
        self._definitions: dict[str, bytes] = {}

    def definitions(self) -> Mapping[str, bytes]:
        """Serialized FunctionDefs by name. A function never changes, so they are read again only if there are more."""
        with self.lock:
            count = without_gil.TF_GraphNumFunctions(self.pointer)
            if count != len(self._definitions):
                pointers = (ctypes.c_void_p * count)()
                call(without_gil.TF_GraphGetFunctions, self.pointer, pointers, count)
                for definition in map(take_definition, pointers):
                    self._definitions[definition.signature.name] = definition.SerializeToString(deterministic=True)
            return self._definitions

    def find_function(self, name: str) -> Function | None:
        definitions = self.definitions()
        return function_in(definitions, name) if name in definitions else None

    def add_function(self, function: Function) -> None:
        """Add it and those that it calls. TensorFlow refuses a different function under a name that it has."""
        with self.lock:
            known = self.definitions()
            for name, data in function._definitions.items():
                if known.get(name) != data:
                    context = f"Cannot add the function {name!r} to the graph"
                    pointer = call(without_gil.TF_FunctionImportFunctionDef, data, len(data), context=context)
                    with Handle("function", pointer, without_gil.TF_DeleteFunction):
                        call(without_gil.TF_GraphCopyFunction, self.pointer, pointer, None, context=context)
                    self._definitions[name] = data


def function_in(library: Mapping[str, bytes], name: str) -> Function:
    """A function of the library, with just the others that it needs."""
    return Function(name, {found: library[found] for found in functions_called_by([protos.NodeDef(op=name)], library)})


def take_definition(pointer: int) -> Any:
    """Read a TF_Function's FunctionDef, and free it."""
    with Handle("function", pointer, without_gil.TF_DeleteFunction):
        return protos.FunctionDef.FromString(call_for_bytes(without_gil.TF_FunctionToFunctionDef, pointer))
