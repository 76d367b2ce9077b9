"""Reads a GraphDef into a graph."""

import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from aiotf._graph.lookup import element
from aiotf._graph.operation import Operation, Output
from aiotf._graph.store import Store
from aiotf._ops.hidden import RESERVED, is_hidden
from aiotf._ops.variables import ANONYMOUS_NAME
from aiotf._util.checks import read_file, require_path, serialized
from aiotf._util.messages import suggestion
from aiotf._values import protos
from aiotf.errors import InvalidArgumentError
from aiotf.native import BorrowedBuffer, Handle, call, with_gil, without_gil

_TEXT_FORMAT = re.compile(rb"(?:\s|#[^\n]*\n)*(?:node|library|versions)\s*[:{<]")
SAVED_MODEL_START = b"\x08\x01\x12"  # schema version 1, then a MetaGraphDef
_LOAD_INSTEAD = "Load its folder with Model.load or Session.from_saved_model."
_MAP_KEY = re.compile(r"\^(?P<control>[^:\0]+)|(?P<node>[^:\0]+)(?::(?P<index>[0-9]{1,9}))?")


def import_graph_def(store: Store, graph_def: Any, prefix: str, input_map: Mapping[str, Any]) -> None:
    data, source = read_graph_def(graph_def)
    message, nodes = parse_graph_def(data, source)
    scope = store.names.prefix_for_import(prefix)
    if scope and _separate_variables(message, nodes, scope):
        data = message.SerializeToString()
    options = Handle("import options", with_gil.TF_NewImportGraphDefOptions(), with_gil.TF_DeleteImportGraphDefOptions)
    with options as pointer, store.lock:
        for node in nodes:
            name = scope + node.name
            if is_hidden(name):
                raise InvalidArgumentError(f"Cannot import {name!r}: {RESERVED}.")
            if store.names.is_taken(name):
                raise InvalidArgumentError(
                    f"Cannot import {source}: the graph already has an operation named {name!r}. Pass another prefix=."
                )
        with_gil.TF_ImportGraphDefOptionsSetPrefix(pointer, scope.encode())
        _map_inputs(store, pointer, nodes, input_map)
        context = f"Cannot import {source}"
        call(without_gil.TF_GraphImportGraphDef, store.pointer, BorrowedBuffer(data), pointer, context=context)


def read_graph_def(graph_def: Any) -> tuple[bytes, str]:
    """Its bytes, and what to call it in a message."""
    if not isinstance(graph_def, (str, os.PathLike)):
        return serialized("graph_def", graph_def), "the data"
    path = require_path("graph_def", graph_def)
    if os.path.isfile(path / "saved_model.pb"):
        raise InvalidArgumentError(f"{path} is a SavedModel, not a GraphDef. {_LOAD_INSTEAD}")
    data = read_file(path)
    if not data:
        raise InvalidArgumentError(f"Cannot import {path}: the file is empty.")
    return data, str(path)


def parse_graph_def(data: bytes, source: str) -> tuple[Any, list[Any]]:
    """The GraphDef and its NodeDefs. Many other messages parse as one, with fields that mean nothing."""
    if data.startswith(SAVED_MODEL_START):
        raise InvalidArgumentError(f"Cannot import {source}: it is a SavedModel, not a GraphDef. {_LOAD_INSTEAD}")
    try:
        message = protos.GraphDef.FromString(data)
        nodes = [protos.NodeDef.FromString(node) for node in message.node]
        # With no nodes, the first field is the library, the versions or the debug info.
        if all(node.name and node.op for node in nodes) and (nodes or data[:1] in b'\x12\x18"*'):
            return message, nodes
    except (DecodeError, UnicodeDecodeError):
        pass
    if source.endswith(".meta"):
        raise InvalidArgumentError(
            f"Cannot import {source}: it is a TF1 checkpoint's meta graph, not a GraphDef. Open it with "
            "Model.from_graph, whose `session` has the graph with its variables restored."
        )
    if _TEXT_FORMAT.match(data[:4096]):
        raise InvalidArgumentError(
            f"Cannot import {source}: it is a GraphDef in text format, and only the binary one is read. "
            "Write it with tf.io.write_graph(..., as_text=False)."
        )
    raise InvalidArgumentError(f"Cannot import {source}: it is damaged, cut short, or not a binary GraphDef.")


def _separate_variables(message: Any, nodes: Sequence[Any], scope: str) -> bool:
    """A session finds a variable by its shared name, so two imports of one GraphDef would share their variables."""
    changed = False
    for index, node in enumerate(nodes):
        if node.op == "VarHandleOp" and node.attr["shared_name"].s != ANONYMOUS_NAME:
            node.attr["shared_name"].s = scope.encode() + node.attr["shared_name"].s
            message.node[index] = node.SerializeToString()
            changed = True
    return changed


def _map_inputs(store: Store, options: int, nodes: Sequence[Any], input_map: Mapping[str, Any]) -> None:
    if not isinstance(input_map, Mapping):
        raise InvalidArgumentError(f"input_map must map names to tensors; got a {type(input_map).__qualname__}.")
    names = {node.name for node in nodes}
    for key, reference in input_map.items():
        parts = _MAP_KEY.fullmatch(key) if isinstance(key, str) else None
        if parts is None:
            raise InvalidArgumentError(f"A key of input_map must be like 'x:0' or '^init', not {reprlib.repr(key)}.")
        # TensorFlow would silently ignore a key that matches nothing.
        name, index = parts["control"] or parts["node"], int(parts["index"] or 0)
        if name not in names:
            raise InvalidArgumentError(f"input_map names {name!r}, which the GraphDef lacks.{suggestion(name, names)}")
        if index and not any(f"{name}:{index}" in node.input for node in nodes):
            raise InvalidArgumentError(f"input_map names {key!r}, which no node of the GraphDef takes.")
        found = element(store, reference, f"input_map[{key!r}]")
        if parts["control"]:
            operation = found if isinstance(found, Operation) else found.op
            with_gil.TF_ImportGraphDefOptionsRemapControlDependency(options, name.encode(), operation._pointer)
        elif isinstance(found, Output):
            with_gil.TF_ImportGraphDefOptionsAddInputMapping(options, name.encode(), index, found._port)
        else:
            raise InvalidArgumentError(f"input_map[{key!r}] must be a tensor, not the operation {found.name!r}.")
