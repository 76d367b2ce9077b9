"""Replaces each call of a function by the function's nodes, so that later passes see one flat graph."""

from collections.abc import Iterable
from typing import Any

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node
from aiotf._optimize.passes.simplify import is_never_written
from aiotf._optimize.reading import read_function
from aiotf._optimize.rules import attempt, require
from aiotf._program.kinds import CALLS, is_set

_DEEPEST_NESTING = 32  # a function may call itself
_KEEP_WHOLE = ("_noinline", "_XlaMustCompile", "_XlaCompile")
# Keras has XLA compile each grouped convolution, which makes it many times slower on a CPU. Such a function has only
# these ops. Any other stays compiled: XLA has ops of its own, and answers some inputs that TensorFlow refuses.
_CONVOLVING = frozenset(
    {"Conv2D", "ExpandDims", "Squeeze", "SpaceToBatchND", "BatchToSpaceND"}
    | {"ReadVariableOp", "Const", "Identity", "NoOp"}
)


def inline_calls(draft: Draft) -> None:
    """Loops and branches keep their functions, and so does a call that is marked to stay whole."""
    is_tf1, tried = _has_tf1_control_flow(draft.nodes()), set[Node]()
    for _ in range(_DEEPEST_NESTING):
        calls = [node for node in draft.own_nodes() if node.op in CALLS or node.op in draft.functions]
        if tried.issuperset(calls):
            break
        for call in calls:
            if call not in tried:
                draft.focus = call
                with attempt("inline_calls", call):
                    require(not is_tf1, "the graph has TF1 control flow")
                    _inline(draft, call, draft.functions[call.attr("f") if call.op in CALLS else call.op])
        tried.update(calls)


def _has_tf1_control_flow(nodes: Iterable[Any]) -> bool:
    """Under it, a callee's constants would have to be tied to a loop or branch, and each loop needs its own name."""
    return any(node.op in ("Switch", "RefSwitch") for node in nodes)


def _inline(draft: Draft, call: Node, function: Any) -> None:
    """The call becomes an IdentityN of the function's results, which waits for the function's effects."""
    require(not function.signature.attr, "its function is a template")
    # TensorFlow may swap such a function, as of an LSTM, for a GPU's.
    is_for_cpu = "api_preferred_device" in function.attr and function.attr["api_preferred_device"].s == b"CPU"
    require("api_implements" not in function.attr or (is_for_cpu and draft.only_cpus), "its function implements an API")
    require(not _has_tf1_control_flow(function.node_def), "its function has TF1 control flow")
    # Such a node finds its resource by its own name, which inlining would change.
    owns_state = any(inner.op == "VarHandleOp" or is_set(inner, "use_node_name_sharing") for inner in function.node_def)
    require(not owns_state, "its function has a resource of its own")
    ops = {inner.op for inner in function.node_def}
    if not (draft.only_cpus and "Conv2D" in ops and ops <= _CONVOLVING):
        require(not any(call.attr(key) or is_set(function, key) for key in _KEEP_WHOLE), "it is marked to stay whole")
    operands = [
        draft.add("Identity", x, waits=call.waits) if call.waits and not is_never_written(x) else x for x in call.inputs
    ]
    results, effects = read_function(draft, function, operands)
    done = draft.add_node("NoOp", waits=[*call.waits, *effects])
    for waiter in list(call.waiters):
        draft.connect(waiter, waiter.inputs, [done if earlier is call else earlier for earlier in waiter.waits])
    if results:
        for old, new in zip(call.outputs, draft.add_node("IdentityN", *results, waits=[done]).outputs, strict=True):
            draft.replace(old, new)
