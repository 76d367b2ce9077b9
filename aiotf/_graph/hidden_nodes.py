"""Adds a rewrite's nodes to the graph that they take their inputs from."""

from collections.abc import Mapping
from typing import Any

from aiotf._graph.operation import Operation, Output
from aiotf._graph.store import Store
from aiotf._program.program import Program
from aiotf._program.references import CONTROL, Reference
from aiotf.native import BorrowedBuffer, Handle, call, call_for_bytes, with_gil, without_gil


def add_nodes(store: Store, nodes: Mapping[str, Any], functions: Mapping[str, Any], prefix: str = "") -> None:
    """Add all of the nodes or none. An input that names none of them comes from the graph."""
    # With any other version than the graph's own, a session would refuse the new nodes.
    versions = call_for_bytes(without_gil.TF_GraphVersions, store.pointer)
    data = Program(dict(nodes), dict(functions), versions).serialize()
    options = Handle("import options", with_gil.TF_NewImportGraphDefOptions(), with_gil.TF_DeleteImportGraphDefOptions)
    with options as pointer, store.lock:
        with_gil.TF_ImportGraphDefOptionsSetPrefix(pointer, prefix.encode())
        # A copy is placed with the same nodes as its original, and those are not part of the import.
        with_gil.TF_ImportGraphDefOptionsSetValidateColocationConstraints(pointer, False)
        for source in {Reference.parse(text) for node in nodes.values() for text in node.input}:
            if source.node not in nodes:
                name, existing = source.node.encode(), operation_named(store, source.node)
                if source.port == CONTROL:
                    with_gil.TF_ImportGraphDefOptionsRemapControlDependency(pointer, name, existing._pointer)
                else:
                    port = Output(existing, source.port)._port
                    with_gil.TF_ImportGraphDefOptionsAddInputMapping(pointer, name, source.port, port)
        call(without_gil.TF_GraphImportGraphDef, store.pointer, BorrowedBuffer(data), pointer)


def operation_named(store: Store, name: str) -> Operation:
    """Hidden or not."""
    pointer = without_gil.TF_GraphOperationByName(store.pointer, name.encode())
    if not pointer:
        raise KeyError(name)
    return Operation(store, pointer)
