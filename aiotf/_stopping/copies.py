"""The nodes and functions to add to a graph so that a run of it can be stopped.

A session's nodes cannot be changed. So each node that takes a check, and each that follows one, gets a copy, and the
copies run in their place. What comes before every check, which includes weights, variables and tables, is shared.

A node's copy is the same whichever run asks for it, and every run of a session uses it. So a random op, whose state is
its node's, still has only one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aiotf._program.calls import functions_called_by
from aiotf._program.program import Program, copy_of, new_node
from aiotf._program.references import Reference, node_of
from aiotf._stopping.checks import FLAG_TYPE, Body, Library
from aiotf._stopping.names import FLAG, copy_name


@dataclass(frozen=True)
class Copies:
    # What to add. Its nodes also take inputs from the original graph.
    program: Program
    # The nodes to run as `copy_name(name)`, with FLAG fed.
    copied: frozenset[str]
    # Some loop has no check, as in a dataset's function.
    misses_loops: bool


def stoppable_copies(program: Program, roots: Sequence[str]) -> Copies:
    """`program` is left as it is. A constant needs its value only if it has control inputs or is a few integers."""
    library = Library(program)
    body = Body(library, program.nodes, FLAG, in_function=False)
    body.add_checks(roots)
    copied: set[str] = set()
    for name in body.order:
        if name in body.changed or not copied.isdisjoint(map(node_of, program.nodes[name].input)):
            copied.add(name)
    if not copied:
        return Copies(Program(), frozenset(), body.misses_loops)
    # A node inside a TF1 loop can be fetched only if feeds cut it off from the loop, and so from the flag.
    if any(body.frames[root] for root in roots) or any(_owns_state(program.nodes[name]) for name in copied):
        return Copies(Program(), frozenset(), True)

    nodes = [new_node(FLAG, "Placeholder", dtype={"type": FLAG_TYPE}, shape={"shape": {}}), *body.added.values()]
    for name in body.order:
        if name in copied:
            nodes.append(body.changed[name] if name in body.changed else copy_of(program.nodes[name]))
            nodes[-1].name = copy_name(name)
    for node in nodes:
        for position, source in enumerate(map(Reference.parse, node.input[:])):
            if source.node in copied:
                node.input[position] = str(source._replace(node=copy_name(source.node)))
    added = Program({node.name: node for node in nodes}, functions_called_by(nodes, library.copies()))
    return Copies(added, frozenset(copied), body.misses_loops)


def _owns_state(node: Any) -> bool:
    """A variable, table or queue with no name but its node's. A copy would be another one, and empty."""
    return any(key in node.attr and not node.attr[key].s for key in ("shared_name", "var_name"))
