"""Chooses how a run is stopped, and adds to its graph what that takes."""

import enum
import logging
from collections.abc import Callable
from typing import NamedTuple

from aiotf._graph.analysis import RunElements, read_program
from aiotf._graph.hidden_nodes import add_nodes, operation_named
from aiotf._graph.operation import Operation, Output
from aiotf._graph.store import Store
from aiotf._program.program import Program
from aiotf._program.traits import Traits
from aiotf._stopping.checks import with_checks
from aiotf._stopping.copies import CannotCopy, copies_of
from aiotf._stopping.names import FLAG, copy_name
from aiotf._stopping.queue_nodes import StopNodes, finisher
from aiotf._stopping.residual_guard import with_guards
from aiotf._util.messages import listing
from aiotf.errors import Error

_logger = logging.getLogger("aiotf")
# TensorFlow validates a function only when it runs. If a rewrite trips over a malformed one, the run will say how.
_FAILURES = (CannotCopy, Error, LookupError, ValueError, RecursionError)
# One graph may get copies with checks and guards, and with just one of the two. Their names must differ.
_BOTH, _CHECKS_ONLY, _GUARDS_ONLY = "", "0", "1"


class Means(enum.Enum):
    NONE = enum.auto()  # the run is short, or only closing its session stops it
    FLAG = enum.auto()  # it has no loop, and checks before its heavy ops
    FLAG_IN_LOOPS = enum.auto()  # each of its loops has a check too, so it can run on its worker and be timed there
    QUEUE = enum.auto()  # it blocks, or has a loop with no check. It may have a flag as well.


class StoppableRun(NamedTuple):
    elements: RunElements  # to run in place of the caller's. With a queue, the last feed is the slot.
    means: Means = Means.NONE
    flag: Output | None = None  # the placeholder that its checks read


def make_stoppable(
    store: Store, run: RunElements, traits: Traits, on_local_cpus: bool, stop_nodes: Callable[[], StopNodes]
) -> StoppableRun:
    """A run with the same results, for a session that takes new nodes."""
    # A new node fails every later run of a static session on this graph. Only a run that may never end is worth it.
    if store.static_sessions and not (traits.loops or traits.blocks):
        return StoppableRun(run)
    # Another machine or a GPU would get a copy of the flag, which a stop cannot reach.
    run, flag, misses_loops = _rewritten(store, run) if on_local_cpus else (run, None, True)
    if traits.blocks or (traits.loops and misses_loops):
        nodes = stop_nodes()
        targets = [*run.targets, nodes.watch, finisher(nodes, run.fetches, run.targets)]
        return StoppableRun(RunElements([*run.feeds, nodes.slot], run.fetches, targets), Means.QUEUE, flag)
    return StoppableRun(run, Means.NONE if flag is None else Means.FLAG_IN_LOOPS if traits.loops else Means.FLAG, flag)


def _rewritten(store: Store, run: RunElements) -> tuple[RunElements, Output | None, bool]:
    """The run with its guards and checks, or whichever can be made. Also its flag, and whether that misses loops."""
    roots = [root.name for root in run.roots]
    # All that comes before the roots is read, whatever is fed, so that every run gives a node the same copy.
    guarded = original = read_program(run.roots)
    unguarded, variant = "is not guarded against oneDNN's residual kernel (set TF_ENABLE_ONEDNN_OPTS=0)", _BOTH
    try:
        guarded = with_guards(original)
    except _FAILURES as error:
        _log_fallback(roots, unguarded, error)
        variant = _CHECKS_ONLY
    try:
        checked, misses_loops = with_checks(guarded, roots)
        copied = _install(store, run, copies_of(original, checked, variant), variant)
        return copied, Output(operation_named(store, FLAG), 0) if FLAG in checked.nodes else None, misses_loops
    except _FAILURES as error:
        _log_fallback(roots, "cannot be stopped between its ops", error)
    try:
        return _install(store, run, copies_of(original, guarded, _GUARDS_ONLY), _GUARDS_ONLY), None, True
    except _FAILURES as error:
        _log_fallback(roots, unguarded, error)
        return run, None, True


def _install(store: Store, run: RunElements, copies: Program, variant: str) -> RunElements:
    """Add whatever an earlier run has not added, and find the run's elements among the copies."""
    with store.lock:
        if nodes := {name: node for name, node in copies.nodes.items() if not store.names.is_taken(name)}:
            known = store.definitions()
            add_nodes(store, nodes, {name: body for name, body in copies.functions.items() if name not in known})

    def operation(original: Operation) -> Operation:
        name = copy_name(original.name, variant)
        return operation_named(store, name) if name in copies.nodes else original

    feeds, fetches = ([Output(operation(x.op), x.index) for x in tensors] for tensors in (run.feeds, run.fetches))
    return RunElements(feeds, fetches, list(map(operation, run.targets)))


def _log_fallback(roots: list[str], loss: str, error: Exception) -> None:
    is_expected = isinstance(error, CannotCopy)
    cause = str(error) if is_expected else f"rewriting it failed: {error!r}"
    _logger.log(
        logging.INFO if is_expected else logging.WARNING, "The run of %s %s, since %s.", listing(roots), loss, cause
    )
