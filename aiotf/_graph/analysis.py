"""Reads the part of a live graph that a run executes, for `_program` to answer questions about."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from aiotf._graph.operation import Operation, Output
from aiotf._ops.registry import registered_ops
from aiotf._program.calls import functions_called_by
from aiotf._program.program import Program, new_node
from aiotf._util.toposort import needs_first
from aiotf._values import protos

# A constant with more elements is taken for weights. Axes, permutations and paddings have fewer.
_LARGEST_CONSTANT_READ = 64


class RunElements(NamedTuple):
    """What one run is given, and what it is asked for."""

    feeds: Sequence[Output]
    fetches: Sequence[Output]
    targets: Sequence[Operation] = ()

    @property
    def roots(self) -> list[Operation]:
        return [*(fetch.op for fetch in self.fetches if fetch not in self.feeds), *self.targets]


def ancestors(roots: Iterable[Operation], fed: Collection[Output] = ()) -> list[Operation]:
    """The roots and every operation that they need, given that `fed` is not computed."""
    return needs_first(roots, lambda op: [*(x.op for x in op.inputs if x not in fed), *op.control_inputs])


def read_program(roots: Iterable[Operation], fed: Collection[Output] = (), *, weights: bool = False) -> Program:
    """The `ancestors`, in their order, and the functions that they call.

    Without `weights`, a large constant outside the functions has its shape in `_output_shapes`, and no value.
    """
    operations = ancestors(roots, set(fed))
    nodes = {operation.name: _read_node(operation, weights) for operation in operations}
    callers = [operation for operation in operations if calls_functions(operation)]
    library = callers[0]._store.definitions() if callers else {}
    return Program(nodes, functions_called_by([nodes[caller.name] for caller in callers], library))


def add_shapes(program: Program, operations: Iterable[Operation]) -> None:
    """Give the nodes their `_output_shapes`, which those in an exported model's functions have already."""
    for operation in operations:
        shapes = program.nodes[operation.name].attr["_output_shapes"].list.shape
        del shapes[:]
        for shape in (output.shape for output in operation.outputs):
            shapes.add(unknown_rank=shape is None, dim=[{"size": -1 if size is None else size} for size in shape or ()])


def calls_functions(operation: Operation) -> bool:
    definition = registered_ops().get(operation.type)
    if definition is None:  # its type is the name of a function
        return True
    return any("func" in attr.type for attr in definition.attr)


def _read_node(operation: Operation, weights: bool) -> Any:
    # A constant with a control input may have to be copied, as the stopping of runs does, and so needs its value.
    if not weights and operation.type == "Const" and not operation.control_inputs:
        sizes = [size or 0 for size in Output(operation, 0).shape or ()]
        if math.prod(sizes) > _LARGEST_CONSTANT_READ:
            shapes = {"list": {"shape": [{"dim": [{"size": size} for size in sizes]}]}}
            return new_node(operation.name, "Const", (), operation.device, _output_shapes=shapes)
    return protos.NodeDef.FromString(operation.to_node_def())
