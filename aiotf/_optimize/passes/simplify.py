"""Removes the nodes that only pass a tensor on, and the control inputs that order nothing."""

from typing import Any

from aiotf._optimize.draft import Draft
from aiotf._program.references import Reference, control_inputs, data_inputs

_FORWARDING = frozenset({"Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot"})
# With no write in the signature, nothing has to follow one of these, and none has to run for its own sake.
_WITHOUT_EFFECT = frozenset({"Const", "NoOp", "ReadVariableOp", "VarHandleOp", "VariableV2", "Variable"})
# An Identity after one of these stands for a branch, or turns a reference into a value.
_NEEDS_IDENTITY = frozenset({"Switch", "RefSwitch", "VariableV2", "Variable"})


def simplify(draft: Draft) -> None:
    forwarded: dict[str, str] = {}
    for node in draft.nodes.values():
        waits = [text for text in control_inputs(node) if not _orders_nothing(draft, draft.producer(text))]
        operands = [forwarded.get(text, text) for text in data_inputs(node)]
        node.input[:] = [*operands, *dict.fromkeys(waits)]
        if node.op in _FORWARDING and not waits:
            if any(draft.producer(operand).op in _NEEDS_IDENTITY for operand in operands):
                continue
            for port, operand in enumerate(operands):
                forwarded[str(Reference(node.name, port))] = operand
    draft.prune()


def _orders_nothing(draft: Draft, node: Any) -> bool:
    if node.op == "ReadVariableOp" and len(node.input) == 1:
        return _orders_nothing(draft, draft.producer(node.input[0]))
    return node.op in _WITHOUT_EFFECT and not node.input
