"""Finds a graph's variables and tables, and the names under which a checkpoint holds them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiotf._graph.graph import Graph
from aiotf._graph.operation import Operation, Output
from aiotf._ops.hidden import is_hidden
from aiotf._ops.variables import ANONYMOUS_NAME
from aiotf._program import kinds
from aiotf._program.writes import storage_of
from aiotf._values import protos
from aiotf._values.dtypes import Shape


class Entry(NamedTuple):
    """One tensor of a checkpoint."""

    key: str
    dtype: int
    shape: Shape  # of all of it, if the variable is only a slice
    slice: str = ""  # as SaveV2 takes it, such as "4 2 0,2:0,2"
    other_key: str = ""  # under which the graph's own saver stores it


@dataclass(frozen=True)
class StateNode:
    """A variable, which has one entry, or a table, which has its keys and its values."""

    node: Any  # its NodeDef
    entries: tuple[Entry, ...]
    in_function: bool
    # The graph's author may not have meant it to be saved: their own saver leaves it out, or it is inside a function.
    optional: bool

    @property
    def storage(self) -> str:
        return storage_of(self.node)

    @property
    def is_variable(self) -> bool:
        return self.node.op in kinds.VARIABLES

    @property
    def is_fixed_table(self) -> bool:
        """Only its initializer can fill such a table."""
        return self.node.op in kinds.TABLES

    def __str__(self) -> str:
        return f"variable {self.storage!r}" if self.is_variable else f"table {self.node.name!r}"


def is_state(op_type: str) -> bool:
    return op_type in kinds.VARIABLES or op_type in kinds.TABLES or op_type in kinds.MUTABLE_TABLES


def find_state(graph: Graph) -> list[StateNode]:
    """Each variable and table once, however many nodes stand for it."""
    operations = list(graph)
    restored = _restored_by_own_saver(operations)
    nodes = [(_node(operation), False) for operation in operations if is_state(operation.type)]
    # A TF2 model keeps each asset's path in a variable. It is set at each load, and would be wrong at the next one.
    path_feeds = [operation for operation in operations if operation.name.startswith("asset_path_initializer")]
    passed_over = {ANONYMOUS_NAME.decode(), *written_by(op for op in operations if _takes(op, path_feeds))}
    found: dict[str, StateNode] = {}
    for node, in_function in *nodes, *((node, True) for node in _variables_in_functions(graph)):
        storage = storage_of(node)
        if storage not in found and storage not in passed_over:
            own = restored.get(storage, [])
            if node.op in kinds.VARIABLES:
                # In a graph from before TensorFlow 1.0, a reference variable's attribute gives () for an unknown shape.
                shape = (
                    _shape(node.attr["shape"].shape) if node.op == "VarHandleOp" else graph[node.name].outputs[0].shape
                )
                entries: tuple[Entry, ...] = (_variable_entry(storage, node.attr["dtype"].type, shape, own),)
            else:
                entries = _table_entries(graph[node.name], node, own)
            found[storage] = StateNode(node, entries, in_function, in_function or (bool(restored) and not own))
    return list(found.values())


def written_by(operations: Iterable[Operation]) -> set[str]:
    """The storage of each variable and table that one of them may write."""
    return {storage for operation in operations for storage in _written(operation)}


def _written(operation: Operation) -> list[str]:
    if operation.type in kinds.CALLS:
        handles = operation.inputs
    else:
        handles = operation.inputs[:1] if kinds.writes(operation.type) else ()
    sources = [_source(handle).op for handle in handles]
    return [storage_of(_node(source)) for source in sources if is_state(source.type)]


def _variable_entry(storage: str, dtype: int, shape: Shape, own: list[tuple[str, str]]) -> Entry:
    key, part = own[0] if own else ("", "")
    if part:
        return Entry(key, dtype, tuple(map(int, part.split()[:-1])), part)
    return Entry(storage, dtype, shape, other_key=key)


def _table_entries(table: Operation, node: Any, own: list[tuple[str, str]]) -> tuple[Entry, ...]:
    """Named as by TensorFlow's own saver. A dense table stores its buckets, which are always rows."""
    value_shape = _shape(node.attr["value_shape"].shape) if "value_shape" in node.attr else ()
    key_shape: Shape = ()
    if "Dense" in node.op:  # its first input is the key that marks an empty bucket
        key_shape, value_shape = ((1,) if shape == () else shape for shape in (table.inputs[0].shape, value_shape))
    key_rows, value_rows = (None if shape is None else (None, *shape) for shape in (key_shape, value_shape))
    keys, values = [key for key, _ in own] if len(own) == 2 else ("", "")
    return (
        Entry(f"{node.name}-keys", node.attr["key_dtype"].type, key_rows, "", keys),
        Entry(f"{node.name}-values", node.attr["value_dtype"].type, value_rows, "", values),
    )


def _restored_by_own_saver(operations: list[Operation]) -> dict[str, list[tuple[str, str]]]:
    """For each storage that a TF1 saver in the graph restores, the key and the slice of each of its tensors."""
    restored: dict[str, list[tuple[str, str]]] = {}
    constants: dict[Operation, list[Any]] = {}
    for operation in operations:
        if kinds.initializes(operation.type):
            reads = [_source(value) for value in operation.inputs[1:]]
            if all(read.op.type == "RestoreV2" for read in reads):
                for read in reads:
                    if read.op not in constants:
                        constants[read.op] = [_strings(names.op) for names in read.op.inputs[1:]]
                parts = [[texts[read.index] for texts in constants[read.op] if texts] for read in reads]
                for storage in _written(operation) if all(len(part) == 2 for part in parts) else ():
                    restored.setdefault(storage, [(key, part) for key, part in parts])
    return restored


def _variables_in_functions(graph: Graph) -> Iterator[Any]:
    with graph._store.lock:
        definitions = dict(graph._store.definitions())
    for name, data in definitions.items():
        if b"VarHandleOp" in data and not is_hidden(name):
            nodes = protos.FunctionDef.FromString(data).node_def
            yield from (node for node in nodes if node.op == "VarHandleOp" and node.attr["shared_name"].s)


def _takes(operation: Operation, sources: list[Operation]) -> bool:
    return operation.type == "AssignVariableOp" and operation.inputs[1].op in sources


def _source(tensor: Output) -> Output:
    while tensor.op.type in ("Identity", "Switch", "RefSwitch"):
        tensor = tensor.op.inputs[0]
    return tensor


def _strings(operation: Operation) -> list[str]:
    """Empty unless it is a constant."""
    return (
        [text.decode(errors="replace") for text in operation.attrs["value"].flat] if operation.type == "Const" else []
    )


def _node(operation: Operation) -> Any:
    return protos.NodeDef.FromString(operation.to_node_def())


def _shape(shape: Any) -> Shape:
    return None if shape.unknown_rank else tuple(None if dim.size < 0 else dim.size for dim in shape.dim)
