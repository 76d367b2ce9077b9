"""What a run may do besides computing its results: loop, block, or write state."""

from collections.abc import Collection
from dataclasses import dataclass

from aiotf._program import kinds
from aiotf._program.program import Program, describe
from aiotf._program.writes import first_real_write


@dataclass(frozen=True)
class Traits:
    op_types: frozenset[str]  # of its nodes, and of those in the functions that it calls
    calls_functions: bool
    # Each names the first such node, as "op Assign 'count'", or is empty. Moving on a random seed is not a write.
    writer: str
    blocker: str

    @property
    def loops(self) -> bool:
        return not self.op_types.isdisjoint(kinds.LOOPS)

    @property
    def blocks(self) -> bool:
        return bool(self.blocker)

    @property
    def side_effect(self) -> str:
        """Why nobody may run it unasked, as a clause that follows "since". Empty if such a run is harmless."""
        return f"its {self.writer} writes state" if self.writer else self.blocker and f"its {self.blocker} may block"


def traits_of(program: Program, fetches: Collection[str] = ()) -> Traits:
    """`program` holds just what the run executes. `fetches` are the names of its results."""
    nodes = list(program.all_nodes())
    writer = next((node for node in nodes if kinds.writes(node.op)), None)
    if writer is not None and any(kinds.is_random(node.op) for node in nodes):
        writer = first_real_write(program, fetches)
    blocker = next((describe(node) for node in nodes if kinds.blocks(node.op)), "")
    op_types = frozenset(node.op for node in nodes)
    return Traits(op_types, bool(program.functions), "" if writer is None else describe(writer), blocker)
