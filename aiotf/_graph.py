"""A TensorFlow graph. Its API is synchronous."""

import ctypes
import os
import reprlib
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

from aiotf import _protos
from aiotf._checks import c_string, read_file, require_path, serialized
from aiotf._dtypes import Shape
from aiotf._messages import suggestion
from aiotf._nodes import HIDDEN_PREFIX
from aiotf._operation import Operation, Output
from aiotf.errors import InvalidArgumentError, UnknownNameError
from aiotf.native import BorrowedBuffer, Handle, blocking, call, call_for_bytes, quick

_T = TypeVar("_T")


class Graph:
    """Operations and the tensors between them. It is freed when nothing refers to it any more."""

    def __init__(self) -> None:
        self._handle = Handle("graph", blocking.TF_NewGraph(), blocking.TF_DeleteGraph)
        self._pointer = self._handle.pointer
        # Held to change the graph and to read what a change touches: workers add hidden nodes.
        self._lock = threading.RLock()
        # A read can wait on a session's first run, so none is made twice.
        self._pointers: dict[str, int] = {}
        self._shapes: dict[tuple[int, int], Shape] = {}
        self._extensions: dict[type, Any] = {}

    @classmethod
    def from_graph_def(cls, graph_def: "bytes | str | os.PathLike[str] | Any") -> "Graph":
        """A graph from a binary GraphDef: its bytes, a message, or the path of a file."""
        if isinstance(graph_def, (str, os.PathLike)):
            path = require_path("graph_def", graph_def)
            data, source = read_file(path), str(path)
        else:
            data, source = serialized("graph_def", graph_def), "the GraphDef"
        graph = cls()
        options = Handle("import options", quick.TF_NewImportGraphDefOptions(), quick.TF_DeleteImportGraphDefOptions)
        with options as pointer:
            call(
                blocking.TF_GraphImportGraphDef,
                graph._pointer,
                BorrowedBuffer(data),
                pointer,
                context=f"Cannot import {source}",
            )
        return graph

    def to_graph_def(self) -> bytes:
        """The serialized GraphDef."""
        data = call_for_bytes(blocking.TF_GraphToGraphDef, self._pointer)
        if HIDDEN_PREFIX.encode() not in data:
            return data
        graph_def = _protos.GraphDef.FromString(data)
        graph_def.node[:] = [
            node for node in graph_def.node if not _protos.NodeDef.FromString(node).name.startswith(HIDDEN_PREFIX)
        ]
        return bytes(graph_def.SerializeToString())

    def __iter__(self) -> Iterator[Operation]:
        """The operations, in the order that they were added."""
        position = ctypes.c_size_t(0)
        while pointer := blocking.TF_GraphNextOperation(self._pointer, ctypes.byref(position)):
            operation = Operation(self, pointer)
            if not operation.name.startswith(HIDDEN_PREFIX):
                yield operation

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and "\0" not in name and self._find(name) is not None

    def __getitem__(self, name: str) -> Any:
        """`graph["add"]` is an `Operation`, and `graph["add:0"]` an `Output`."""
        c_string("A name in a graph", name)
        found = self._find(name)
        if found is not None:
            return found
        op_name = name.partition(":")[0]
        operation = self._find(op_name)
        if isinstance(operation, Operation):
            raise UnknownNameError(
                f"The graph has no tensor {name!r}: {op_name!r} has {len(operation.outputs)} outputs."
            )
        hint = suggestion(op_name, (operation.name for operation in self))
        raise UnknownNameError(f"The graph has no operation {op_name!r}.{hint}")

    def __reduce__(self) -> Any:
        raise TypeError("A Graph cannot be copied or pickled. Use to_graph_def() and Graph.from_graph_def().")

    def __repr__(self) -> str:
        return f"<aiotf.Graph of {sum(1 for _ in self)} operations>"

    def _find(self, name: str) -> Operation | Output | None:
        op_name, colon, index = name.partition(":")
        pointer = self._pointers.get(op_name)
        if pointer is None:
            pointer = blocking.TF_GraphOperationByName(self._pointer, op_name.encode(errors="replace"))
            if not pointer or op_name.startswith(HIDDEN_PREFIX):
                return None
            self._pointers[op_name] = pointer
        operation = Operation(self, pointer)
        if not colon:
            return operation
        if index.isdecimal() and len(index) < 10 and int(index) < quick.TF_OperationNumOutputs(pointer):
            return Output(operation, int(index))
        return None

    def _element(self, reference: Any, role: str) -> Operation | Output:
        """The operation or output of this graph that a name or an object stands for."""
        if isinstance(reference, str):
            element: Operation | Output = self[reference]
            return element
        if not isinstance(reference, (Operation, Output)):
            raise InvalidArgumentError(
                f"{role} must be an Output, an Operation or the name of one, not {reprlib.repr(reference)}."
            )
        # TensorFlow would look it up here by name, and silently use a namesake.
        if reference.graph is not self:
            raise InvalidArgumentError(f"{role} {reference.name!r} belongs to another graph.")
        return reference

    def _extension(self, kind: type[_T]) -> _T:
        """State that a higher layer keeps for this graph. It must not refer to the graph."""
        with self._lock:
            if kind not in self._extensions:
                self._extensions[kind] = kind()
            extension: _T = self._extensions[kind]
            return extension
