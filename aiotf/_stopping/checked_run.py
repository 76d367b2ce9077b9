"""Adds to a graph the copies that `_rewrite/stop_copies.py` makes, and finds a run's feeds and fetches among them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from aiotf._graph.analysis import ancestors
from aiotf._graph.hidden_nodes import add_nodes, operation_named
from aiotf._graph.operation import Operation, Output
from aiotf._graph.store import Store
from aiotf._ops.function import names_called
from aiotf._program.program import Program
from aiotf._stopping.copies import stoppable_copies
from aiotf._stopping.names import FLAG, copy_name
from aiotf._values import protos
from aiotf._values.dtypes import DType
from aiotf.errors import Error
from aiotf.native import with_gil

_MOST_INDICES = 64  # in a permutation or a list of paddings


class Run(NamedTuple):
    feeds: Sequence[Output]
    fetches: Sequence[Output]
    targets: Sequence[Operation]


class Checked(NamedTuple):
    run: Run
    # The placeholder that the run's checks read, if it has any.
    flag: Output | None = None
    misses_loops: bool = True


def with_checks(store: Store, run: Run) -> Checked:
    """A run with the same results that its flag can stop, or the same run if the rewrite has nothing to offer."""
    roots = [*(fetch.op for fetch in run.fetches), *run.targets]
    try:
        copies = stoppable_copies(_read(store, roots), [root.name for root in roots])
        if copies.copied:
            _add(store, copies.program)
    except (Error, LookupError, ValueError, RecursionError):
        # TensorFlow validates a function only when it runs. If this one is malformed, the run will say how.
        return Checked(run)

    def operation(original: Operation) -> Operation:
        return operation_named(store, copy_name(original.name)) if original.name in copies.copied else original

    copied = Run(
        [Output(operation(feed.op), feed.index) for feed in run.feeds],
        [Output(operation(fetch.op), fetch.index) for fetch in run.fetches],
        [operation(target) for target in run.targets],
    )
    return Checked(copied, Output(operation_named(store, FLAG), 0) if copies.copied else None, copies.misses_loops)


def _read(store: Store, roots: Iterable[Operation]) -> Program:
    """All that comes before the roots, whatever is fed, so that every run gives a node the same copy."""
    program = Program()
    for operation in ancestors(roots):
        if _is_shared_weight(operation):
            program.nodes[operation.name] = protos.NodeDef(name=operation.name, op="Const", device=operation.device)
        else:
            program.nodes[operation.name] = protos.NodeDef.FromString(operation.to_node_def())
    definitions, callers = store.definitions(), list(program.nodes.values())
    while callers:
        for name in names_called(callers.pop()):
            if name in definitions and name not in program.functions:
                program.functions[name] = protos.FunctionDef.FromString(definitions[name])
                callers += program.functions[name].node_def
    return program


def _is_shared_weight(operation: Operation) -> bool:
    """A constant without control inputs is never copied, and a large one's value is of no interest."""
    if operation.type != "Const" or operation.control_inputs:
        return False
    output = Output(operation, 0)
    is_index = with_gil.TF_OperationOutputType(output._port) in (DType.int32, DType.int64)
    return not is_index or math.prod(size or 0 for size in output.shape or ()) > _MOST_INDICES


def _add(store: Store, program: Program) -> None:
    """Add whatever an earlier run has not added."""
    with store.lock:
        if nodes := {name: node for name, node in program.nodes.items() if not store.names.is_taken(name)}:
            known = store.definitions()
            add_nodes(store, nodes, {name: body for name, body in program.functions.items() if name not in known})
