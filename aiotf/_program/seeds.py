"""Tells a write of real state from one that only moves on the seed of random ops.

Keras 3 keeps the seed of a random layer in a variable, and adds to it at each draw, even of a mask that goes unused.
"""

import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from aiotf._program import kinds
from aiotf._program.calls import names_called
from aiotf._program.flow import Flow
from aiotf._program.program import Program
from aiotf._program.writes import storage_of

_FEEDS = 1


def first_real_write(program: Program, fetches: Collection[str]) -> Any:
    """The first node that writes anything but a seed, or None.

    A seed is a variable that seeds a stateless random op, reaches no fetch in any other way, and is not written from
    a feed or from other state.
    """
    flow = _Sources(program)
    try:
        fetched = _union(map(flow.run(program.nodes, {}), fetches))
    except (LookupError, RecursionError):
        return next(node for node in program.all_nodes() if kinds.writes(node.op))
    seeds = flow.seeding & ~fetched & ~_FEEDS
    return next((node for node, sources in flow.writes if not sources or sources & ~seeds), None)


class _Sources(Flow[int]):
    """Where each tensor's values come from, as the bits of an int: one for all feeds, and one for each variable."""

    def __init__(self, program: Program) -> None:
        super().__init__(program, _FEEDS)
        self.seeding = 0
        self.writes: list[tuple[Any, int]] = []
        self._bits: dict[str, int] = {}

    def apply(self, node: Any, inputs: list[int]) -> Sequence[int]:
        op = node.op
        if op in kinds.VARIABLES:
            return [self._bits.setdefault(storage_of(node), 2 << len(self._bits))]
        if op in kinds.PLACEHOLDERS:
            return [_FEEDS]
        called = [name for name in names_called(node) if name in self.program.functions]
        if op in kinds.BRANCHES:
            results = [self.call(name, inputs[1:]) for name in called]
            return [_union(options) | inputs[0] for options in zip(*results, strict=False)]
        if op in kinds.WHILES:
            body = node.attr["body"].func.name
            while (after := list(map(operator.or_, inputs, self.call(body, inputs)))) != inputs:
                inputs = after
            decider = _union(self.call(node.attr["cond"].func.name, inputs))
            return [sources | decider for sources in inputs]
        for name in called:  # as by a dataset. Only the op knows their arguments, so those count as feeds.
            self.call(name, [])
        if kinds.writes(op):
            self.writes.append((node, _union(inputs)))
        if op.startswith("Stateless") and kinds.is_random(op) and inputs:
            self.seeding |= inputs.pop(0 if "GetKeyCounter" in op else 1)
        return inputs if op == "IdentityN" else [_union(inputs)]


def _union(sources: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sources, 0)
