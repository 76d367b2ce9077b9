"""What a run will execute, found by walking back from its fetches and into the functions they call."""

from collections.abc import Collection, Iterable

from aiotf._graph.graph import Graph
from aiotf._graph.operation import Operation, Output
from aiotf._ops.registry import registered_ops
from aiotf._program.traits import Traits
from aiotf._util.toposort import needs_first
from aiotf._values import protos


def ancestors(roots: Iterable[Operation], fed: Collection[Output] = ()) -> list[Operation]:
    """The roots and every operation that they need, given that `fed` is not computed."""
    return needs_first(roots, lambda op: [*(x.op for x in op.inputs if x not in fed), *op.control_inputs])


def traits_of(graph: Graph, roots: Iterable[Operation], fed: Collection[Output] = ()) -> Traits:
    traits = Traits()
    for operation in ancestors(roots, fed):
        if calls_functions(operation):
            traits.add_node(protos.NodeDef.FromString(operation.to_node_def()))
        else:
            traits.op_types.add(operation.type)
    definitions = graph._store.definitions()
    visited: set[str] = set()
    # A function is called through an attribute, or as an op of its own name.
    while pending := ((traits.calls | traits.op_types) & definitions.keys()) - visited:
        visited |= pending
        for name in pending:
            for node in protos.FunctionDef.FromString(definitions[name]).node_def:
                traits.add_node(node)
    traits.calls |= visited
    return traits


def calls_functions(operation: Operation) -> bool:
    definition = registered_ops().get(operation.type)
    if definition is None:  # its type is the name of a function
        return True
    return any("func" in attr.type for attr in definition.attr)
