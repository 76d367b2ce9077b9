"""Replaces each call of a function by the function's nodes, so that later passes see one flat graph."""

from collections.abc import Iterable
from typing import Any

from aiotf._ops.registry import op_def
from aiotf._optimize.draft import Draft
from aiotf._program.kinds import CALLS, is_set
from aiotf._program.references import CONTROL, Reference, control_inputs, data_inputs, is_control, node_of
from aiotf._values.dtypes import DType

_DEEPEST_NESTING = 32  # a function may call itself
_KEEP_WHOLE = ("_noinline", "_XlaMustCompile", "_XlaCompile")


def inline_calls(draft: Draft) -> None:
    """Loops and branches keep their functions, and so does a call that is marked to stay whole."""
    if _has_tf1_control_flow(draft.nodes.values()):
        return
    for _ in range(_DEEPEST_NESTING):
        calls = [(node, function) for node in draft.own_nodes() if (function := _callee(draft, node)) is not None]
        if not calls:
            break
        effects = {f"^{call.name}": _inline(draft, call, function) for call, function in calls}
        for node in draft.own_nodes():
            node.input[:] = [effects.get(text, text) for text in node.input]
        draft.prune()


def _has_tf1_control_flow(nodes: Iterable[Any]) -> bool:
    """Under it, a callee's constants would have to be tied to a loop or branch, and each loop needs its own name."""
    return any(node.op in ("Switch", "RefSwitch") for node in nodes)


def _callee(draft: Draft, node: Any) -> Any:
    is_partitioned = node.op in CALLS
    function = draft.functions.get(node.attr["f"].func.name if is_partitioned else node.op)
    # Attributes make it a template. TensorFlow may swap one that implements an API, such as an LSTM, for a GPU's.
    if function is None or function.signature.attr or "api_implements" in function.attr:
        return None
    if _has_tf1_control_flow(function.node_def):
        return None
    # Such a node finds its resource by its own name, which inlining would change.
    if any(inner.op == "VarHandleOp" or is_set(inner, "use_node_name_sharing") for inner in function.node_def):
        return None
    return None if any(is_set(message, key) for message in (node, function) for key in _KEEP_WHOLE) else function


def _inline(draft: Draft, call: Any, function: Any) -> str:
    """The call becomes an IdentityN of the function's results. Returns the control input for its effects alone."""
    body = {node.name: node for node in function.node_def}
    names = {name: draft.fresh_name(f"{call.name}/{name}") for name in body}
    waits = control_inputs(call)
    arguments = {}
    for argument, operand in zip(function.signature.input_arg, data_inputs(call), strict=True):
        # No optimized signature writes state, so a read of a resource has nothing to wait for.
        if waits and argument.type != DType.resource:
            operand = draft.add_beside(call, "Identity", [operand, *waits], T={"type": argument.type})
        arguments[argument.name] = operand

    def translate(text: str) -> str:
        source = Reference.parse(text)
        if source.node in arguments:
            return f"^{node_of(arguments[source.node])}" if is_control(text) else arguments[source.node]
        port = CONTROL if is_control(text) else _first_port(draft, body[source.node], source.output) + source.port
        return str(Reference(names[source.node], port))

    for name, original in body.items():
        node = draft.adopt(original, names[name], map(translate, original.input))
        node.device = node.device or call.device
    outputs = function.signature.output_arg
    results = [translate(function.ret[output.name]) for output in outputs]
    effects = [*waits, *(f"^{names[name]}" for name in sorted(function.control_ret.values()))]
    done = f"^{draft.add_beside(call, 'NoOp', effects)}"
    draft.replace(call, "IdentityN", [*results, done], T={"list": {"type": [output.type for output in outputs]}})
    return done


def _first_port(draft: Draft, node: Any, output_name: str) -> int:
    """Where one named output starts among all of a node's tensors. An output may be a list."""
    if node.op in draft.functions:
        return [output.name for output in draft.functions[node.op].signature.output_arg].index(output_name)
    spec, port = op_def(node.op), 0
    for output in spec.outputs:
        if output.name == output_name:
            break
        if key := output.number_attr or output.type_list_attr:
            value = node.attr[key] if key in node.attr else spec.attrs[key].default_value
            port += value.i if output.number_attr else len(value.list.type)
        else:
            port += 1
    return port
