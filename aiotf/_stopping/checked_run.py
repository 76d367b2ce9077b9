"""Adds to a graph the copies that `_rewrite/stop_copies.py` makes, and finds a run's feeds and fetches among them."""

from typing import NamedTuple

from aiotf._graph.analysis import RunElements, read_program
from aiotf._graph.hidden_nodes import add_nodes, operation_named
from aiotf._graph.operation import Operation, Output
from aiotf._graph.store import Store
from aiotf._program.program import Program
from aiotf._stopping.copies import stoppable_copies
from aiotf._stopping.names import FLAG, copy_name
from aiotf.errors import Error


class Checked(NamedTuple):
    run: RunElements
    # The placeholder that the run's checks read, if it has any.
    flag: Output | None = None
    misses_loops: bool = True


def with_checks(store: Store, run: RunElements) -> Checked:
    """A run with the same results that its flag can stop, or the same run if the rewrite has nothing to offer."""
    roots = run.roots
    try:
        # All that comes before the roots is read, whatever is fed, so that every run gives a node the same copy.
        copies = stoppable_copies(read_program(roots), [root.name for root in roots])
        if copies.copied:
            _add(store, copies.program)
    except (Error, LookupError, ValueError, RecursionError):
        # TensorFlow validates a function only when it runs. If this one is malformed, the run will say how.
        return Checked(run)

    def operation(original: Operation) -> Operation:
        return operation_named(store, copy_name(original.name)) if original.name in copies.copied else original

    copied = RunElements(
        [Output(operation(feed.op), feed.index) for feed in run.feeds],
        [Output(operation(fetch.op), fetch.index) for fetch in run.fetches],
        [operation(target) for target in run.targets],
    )
    return Checked(copied, Output(operation_named(store, FLAG), 0) if copies.copied else None, copies.misses_loops)


def _add(store: Store, program: Program) -> None:
    """Add whatever an earlier run has not added."""
    with store.lock:
        if nodes := {name: node for name, node in program.nodes.items() if not store.names.is_taken(name)}:
            known = store.definitions()
            add_nodes(store, nodes, {name: body for name, body in program.functions.items() if name not in known})
