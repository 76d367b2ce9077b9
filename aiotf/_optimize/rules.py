"""What a pass is, how it declines, and how a list of passes is run."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias, TypeVar

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node

Pass: TypeAlias = Callable[[Draft], None]
_T = TypeVar("_T")

_logger = logging.getLogger("aiotf.optimize")
checks_drafts = False  # Tests turn it on, and `run_passes` then checks the draft after each pass.


class PassFailed(Exception):
    """Its message names the pass, and its cause is what that raised."""


class _Declined(Exception):
    pass


def require(condition: object, reason: str) -> None:
    """A guard: the rule leaves its node alone unless `condition` holds. `reason` follows the word "since"."""
    if not condition:
        raise _Declined(reason)


def given(value: _T | None, reason: str) -> _T:
    """A guard: `value`, unless it is None."""
    if value is None:
        raise _Declined(reason)
    return value


@contextlib.contextmanager
def attempt(what: str, node: Node) -> Iterator[None]:
    """A guard that fails inside ends the block, and its reason is logged."""
    try:
        yield
    except _Declined as reason:
        _logger.debug("%s left %s alone, since %s.", what, node, reason)


def rule(*ops: str, any_type: bool = False) -> Callable[[Callable[[Draft, Node], None]], Pass]:
    """Makes a pass of a function that rewrites one node. It gets each node of these types, inputs first.

    Without `any_type`, it gets only those that compute with float32 and wait for nothing but their operands, and
    none inside a TF1 loop. With no `ops`, it gets nodes of every op.
    """

    def as_pass(rewrite: Callable[[Draft, Node], None]) -> Pass:
        @functools.wraps(rewrite)
        def apply(draft: Draft) -> None:
            in_loops = set() if any_type else draft.in_tf1_loops()
            for node in draft.own_nodes():
                if (not ops or node.op in ops) and node in draft and (any_type or node.is_plain_float):
                    draft.focus = node
                    with attempt(rewrite.__name__, node):
                        require(node not in in_loops, "it is in a TF1 loop, where a new constant or check cannot go")
                        rewrite(draft, node)
                    draft.sweep()

        return apply

    return as_pass


def run_passes(draft: Draft, passes: Iterable[Pass]) -> list[str]:
    """Returns the names of the passes that changed the draft."""
    changers = []
    for apply in passes:
        edits = draft.edits
        try:
            apply(draft)
            draft.sweep()
            if checks_drafts:
                draft.check()
        except Exception as error:
            raise PassFailed(f"the pass {apply.__name__} failed at {draft.focus}") from error
        if draft.edits != edits:
            changers.append(apply.__name__)
    return changers
