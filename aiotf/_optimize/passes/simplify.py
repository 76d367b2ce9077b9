"""Removes the nodes that only pass a tensor on, and the control inputs that order nothing."""

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.rules import require, rule
from aiotf._values.dtypes import DType

_FORWARDING = frozenset({"Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot"})
# Nothing has to follow one of these, and none has to run for its own sake.
_WITHOUT_EFFECT = frozenset({"Const", "NoOp", "VarHandleOp", "VariableV2", "Variable"})
# An Identity after one of these stands for a branch, or turns a reference into a value.
_NEEDS_IDENTITY = frozenset({"Switch", "RefSwitch", "VariableV2", "Variable"})


@rule(any_type=True)
def simplify(draft: Draft, node: Node) -> None:
    if any(map(_orders_nothing, node.waits)):
        draft.connect(node, node.inputs, [earlier for earlier in node.waits if not _orders_nothing(earlier)])
    if node.op in _FORWARDING:
        require(not node.waits, "it waits for another node")
        require(all(x.producer.op not in _NEEDS_IDENTITY for x in node.inputs), "it follows a branch or a reference")
        for output, operand in zip(node.outputs, node.inputs, strict=True):
            draft.replace(output, operand)


def is_never_written(handle: Value) -> bool:
    """Whether this is a float32 variable. An optimized signature writes nothing but seeds, which are integers."""
    return handle.producer.op == "VarHandleOp" and handle.producer.attr("dtype") == DType.float32


def _orders_nothing(node: Node) -> bool:
    is_idle = is_never_written(node.inputs[0]) if node.op == "ReadVariableOp" else node.op in _WITHOUT_EFFECT
    return is_idle and not node.waits
