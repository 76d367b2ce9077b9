"""Reads a model's nodes for the optimizing passes, and adds their result to the same graph, under hidden names.

In the same graph and session, an optimized signature shares the model's tables and its variables that are not frozen.
"""

from collections.abc import Callable

from aiotf._graph.analysis import ancestors, read_program
from aiotf._graph.graph import Graph
from aiotf._graph.hidden_nodes import add_nodes, operation_named
from aiotf._graph.nodes import add_node
from aiotf._graph.operation import Operation, Output
from aiotf._ops.hidden import HIDDEN_PREFIX
from aiotf._ops.placement import require_kernel
from aiotf._ops.registry import op_def
from aiotf._optimize.draft import FLOAT, Draft
from aiotf._program.program import Program
from aiotf._program.references import Reference
from aiotf._values import protos
from aiotf._values.dtypes import DType, Shape


def read_with_shapes(roots: list[Operation]) -> tuple[Program, dict[str, Shape]]:
    """What the roots need, and the static shape of each of its tensors."""
    outputs = (output for operation in ancestors(roots) for output in operation.outputs)
    return read_program(roots, weights=True), {str(Reference(x.op.name, x.index)): x.shape for x in outputs}


def add_read(variable: Operation) -> Output:
    """A tensor with the value of a float32 variable."""
    if variable.type != "VarHandleOp":
        return variable.outputs[0]
    store, dtype = variable._store, protos.AttrValue(**FLOAT).SerializeToString()
    with store.lock:
        name = store.names.unique(f"{HIDDEN_PREFIX}read/{variable.name}")
        return add_node(store, "ReadVariableOp", name, variable.outputs, {"dtype": dtype}).outputs[0]


def add_draft(graph: Graph, draft: Draft, scope: str) -> Callable[[str], Operation]:
    """Add all of the draft's own nodes or none, under a new `scope`. Returns what finds a node by the draft's name."""
    store, prefix, nodes = graph._store, f"{HIDDEN_PREFIX}{scope}/", draft.own_nodes()

    def operation(name: str) -> Operation:
        return operation_named(store, name if name in draft.shared else prefix + name)

    # A node that has no kernel would fail every later run of the session.
    for node in nodes:
        if "_kernel" in node.attr or ("T" in node.attr and node.attr["T"].type == DType.bfloat16):
            require_kernel(op_def(node.op), {"T": node.attr["T"].SerializeToString()}, "")
    add_nodes(store, {node.name: node for node in nodes}, {}, prefix)
    return operation
