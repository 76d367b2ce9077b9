"""Turns reads of variables into constants, which can be folded, and which oneDNN lays out once and not at each run."""

from collections.abc import Collection, Mapping
from typing import Any

from aiotf._optimize.draft import FLOAT, Draft
from aiotf._program.kinds import VARIABLES
from aiotf._program.references import control_inputs, data_inputs
from aiotf._program.writes import storage_of
from aiotf._values.dtypes import Array, DType

# These take a few rows of a table, or none. As a constant, the table would cost memory and save no time.
_LOOKUPS = frozenset({"Gather", "GatherV2", "GatherNd", "ResourceGather", "ResourceGatherNd", "Shape", "Slice"})


def freezable_variables(draft: Draft, written: Collection[str]) -> list[Any]:
    """The float32 variables that the draft computes with, unless their storage is among `written`."""
    uses = draft.uses()

    def is_computed_with(name: str) -> bool:
        return any(
            is_computed_with(user.name) if user.op in ("ReadVariableOp", "Identity") else _computes(draft, user, name)
            for user in uses[name]
        )

    return [
        node
        for node in draft.nodes.values()
        if node.op in VARIABLES
        and node.name in draft.shared
        and node.attr["dtype"].type == DType.float32
        and storage_of(node) not in written
        and is_computed_with(node.name)
    ]


def _computes(draft: Draft, user: Any, name: str) -> bool:
    # A loop or a branch that is given the handle reads the variable for itself.
    return draft.nodes[name].op != "VarHandleOp" and user.op not in _LOOKUPS and name in user.input


def freeze(draft: Draft, values: Mapping[str, Array]) -> None:
    """`values` are by the name of each variable's node."""
    constants = {name: draft.constant(draft.nodes[name], value) for name, value in values.items()}
    for node in list(draft.nodes.values()):
        if node.op == "ReadVariableOp" and node.input[0] in constants:
            draft.replace(node, "Identity", [constants[node.input[0]], *control_inputs(node)], T=FLOAT)
        for position, operand in enumerate(data_inputs(node)):
            if operand in constants and draft.nodes[operand].op != "VarHandleOp":
                node.input[position] = constants[operand]
    draft.prune()
