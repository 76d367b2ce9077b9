"""Turns reads of variables into constants, which can be folded, and which oneDNN lays out once and not at each run."""

from collections.abc import Callable, Collection, Sequence

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.rules import Pass, attempt, require
from aiotf._program.kinds import VARIABLES
from aiotf._values.dtypes import Array, DType

# These take a few rows of a table, or none. As a constant, the table would cost memory and save no time.
_LOOKUPS = frozenset({"Gather", "GatherV2", "GatherNd", "ResourceGather", "ResourceGatherNd", "Shape", "Slice"})


def freezing(written: Collection[str], read: Callable[[Sequence[str]], Sequence[Array]]) -> Pass:
    """`written` names the nodes of the variables that some signature writes. `read` gives the values of others."""

    def freeze(draft: Draft) -> None:
        variables = []
        for node in draft.nodes():
            if node.op in VARIABLES and node.is_shared:
                with attempt("freeze", node):
                    require(node.attr("dtype") == DType.float32, "it is not float32")
                    require(node.name not in written, "a signature writes it")
                    require(any(map(_is_computed_with, _reads(node))), "it is only looked up, or read by a function")
                    variables.append(node)
        for variable, array in zip(variables, read([node.name for node in variables]), strict=True):
            draft.focus = variable
            constant = draft.constant(array)
            for value in _reads(variable):
                draft.replace(value, draft.add("Identity", constant, waits=value.producer.waits))

    return freeze


def _reads(variable: Node) -> list[Value]:
    """A loop or a branch that is given a variable's handle reads it for itself."""
    if variable.op != "VarHandleOp":
        return [variable.output]
    return [user.output for user in variable.output.users if user.op == "ReadVariableOp"]


def _is_computed_with(value: Value) -> bool:
    users = value.users
    return any(_is_computed_with(user.output) if user.op == "Identity" else user.op not in _LOOKUPS for user in users)
