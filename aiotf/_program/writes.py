"""Finds what a program writes, by following each variable's handle and values through it."""

import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from aiotf._ops.registry import op_def
from aiotf._program import kinds
from aiotf._program.calls import names_called
from aiotf._program.flow import Flow
from aiotf._program.program import Program

_READERS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"})
_FORWARDING = frozenset({"Identity", "Enter", "Switch"})
_FEEDS = 1


def storage_of(variable: Any) -> str:
    """The name under which a session keeps a variable or a table. Several nodes may give the same one."""
    shared = variable.attr["shared_name"].s if "shared_name" in variable.attr else b""
    return str(shared.decode(errors="replace") or variable.name)


def written_variables(model: Program, nodes: list[Any]) -> set[str]:
    """The storage of each variable that `nodes` may write. Any use that is not known to be a read counts."""
    flow = _Sources(Program({node.name: node for node in nodes}, model.functions))
    return {storage for storage, handle in flow.handles.items() if handle & flow.written}


def first_real_write(program: Program, fetches: Collection[str]) -> Any:
    """The first node that writes anything but a seed, or None.

    Keras 3 keeps the seed of a random layer in a variable, and adds to it at each draw, even of a mask that goes
    unused. A seed feeds a stateless random op, reaches no fetch in any other way, and is written only from itself.
    """
    flow = _Sources(program)
    seeds = flow.seeding & ~flow.values(_union(map(flow.sources_of, fetches))) & ~_FEEDS
    return next((node for node, sources in flow.writes if not sources or sources & ~seeds), None)


class _Sources(Flow[int]):
    """Where each tensor comes from, as the bits of an int.

    The lowest is for the feeds. Each variable has one for its handle, and the next higher for its values.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program, _FEEDS)
        self.handles: dict[str, int] = {}  # by storage
        self.written = self.seeding = 0  # the handles that may be written to, and the values that seed random ops
        self.writes: list[tuple[Any, int]] = []  # each op that writes, with the sources of its inputs' values
        self._resources = self._references = 0  # the handles of TF2's variables, and of TF1's
        self.sources_of = lambda tensor: _FEEDS
        try:
            self.sources_of = self.run(program.nodes, {})
        except (LookupError, RecursionError):  # from a malformed or recursive function, which may write anything
            nodes = list(program.all_nodes())
            self.handles = {storage_of(node): 2 for node in nodes if node.op in kinds.VARIABLES}
            self.written, self.writes = 2, [(node, _FEEDS) for node in nodes if kinds.writes(node.op)]

    def apply(self, node: Any, inputs: list[int]) -> Sequence[int]:
        op = node.op
        if op in kinds.VARIABLES:
            handle = self.handles.setdefault(storage_of(node), 2 << 2 * len(self.handles))
            self._resources |= handle * (op == "VarHandleOp")
            self._references |= handle * (op != "VarHandleOp")
            return [handle]
        if op in kinds.PLACEHOLDERS or op == "IdentityN":
            return inputs or [_FEEDS]
        called = [name for name in names_called(node) if name in self.program.functions]
        if op in kinds.BRANCHES:
            results = [self.call(name, inputs[1:]) for name in called]
            return [_union(options) | self.values(inputs[0]) for options in zip(*results, strict=False)]
        if op in kinds.WHILES:
            while (after := list(map(operator.or_, inputs, self.call(node.attr["body"].func.name, inputs)))) != inputs:
                inputs = after
            decider = self.values(_union(self.call(node.attr["cond"].func.name, inputs)))
            return [sources | decider for sources in inputs]
        for name in called:  # as by a dataset. Only the op knows their arguments, so those count as feeds.
            self.call(name, [])
        given = _union(inputs)
        if op in _FORWARDING:
            return [given & self._resources | self.values(given & ~self._resources)]
        if op not in _READERS:
            self.written |= given & self._resources
        # A TF1 variable is read by any op that does not ask for a reference.
        if given & self._references and op_def(op).uses_refs:
            self.written |= given & self._references
        if kinds.writes(op):
            self.writes.append((node, self.values(given)))
        if op.startswith("Stateless") and kinds.is_random(op) and inputs:
            self.seeding |= self.values(inputs.pop(0 if "GetKeyCounter" in op else 1))
        return [self.values(_union(inputs))]

    def values(self, sources: int) -> int:
        """The same sources, with each handle read."""
        handles = sources & (self._resources | self._references)
        return sources & ~handles | handles << 1


def _union(sources: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sources, 0)
