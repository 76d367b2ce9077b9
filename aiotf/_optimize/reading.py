"""Makes a draft's nodes from the NodeDefs of a graph or of a function."""

from collections.abc import Mapping, Sequence
from typing import Any

from aiotf._ops.attrs import decode_attr
from aiotf._ops.registry import op_def
from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value, tensor_types
from aiotf._optimize.shapes import merged
from aiotf._program.program import Program
from aiotf._program.references import Reference, control_inputs, data_inputs, node_of
from aiotf._util.toposort import needs_first
from aiotf._values.dtypes import DType, Shape


def read_draft(model: Program, shapes: Mapping[str, Shape], feeds: Sequence[str], fetches: Sequence[str]) -> Draft:
    """What the fetches need. `shapes` has the static shape of each of the model's tensors."""
    draft, fed = Draft(model.functions, model.nodes), set(map(node_of, feeds))

    def is_shared(name: str) -> bool:
        original = model.nodes[name]
        is_constant = original.op == "Const" and not original.input
        return name in fed or is_constant or original.op == "Placeholder" or _holds_state(draft, original)

    def needs(name: str) -> list[str]:
        return [] if is_shared(name) else list(map(node_of, model.nodes[name].input))

    def value(text: str) -> Value:
        source = Reference.parse(text)
        return nodes[source.node].outputs[source.port]

    names = needs_first([*fed, *map(node_of, fetches)], needs)
    nodes = {name: _copy(draft, model.nodes[name], name) for name in names}
    for name, node in nodes.items():
        node.is_shared, original = is_shared(name), model.nodes[name]
        for output in node.outputs:
            output.claim = shapes.get(str(output)) if name in fed else merged(shapes.get(str(output)), output.claim)
        if name in fed:
            node.op = "Placeholder"  # A constant or a variable that is fed is neither.
        elif not node.is_shared:
            waits = [nodes[node_of(text)] for text in control_inputs(original)]
            draft.connect(node, map(value, data_inputs(original)), waits)
    for feed in map(value, feeds):
        draft.add_feed(feed, feed.claim)
    draft.connect(draft.caller, map(value, fetches), ())
    draft.sweep()
    return draft


def read_function(draft: Draft, function: Any, operands: Sequence[Value]) -> tuple[list[Value], list[Node]]:
    """Add the nodes of a FunctionDef, applied to `operands`. Returns its results, and the nodes that must also run."""
    arguments = {argument.name: x for argument, x in zip(function.signature.input_arg, operands, strict=True)}
    nodes = {
        original.name: _copy(draft, original, draft.fresh_name(f"{draft.focus.layer}/{original.name}"))
        for original in function.node_def
    }

    def value(text: str) -> Value:
        source = Reference.parse(text)
        if source.node in arguments:
            return arguments[source.node]
        node, port = nodes[source.node], source.port
        for output, types in tensor_types(draft.definition(node.op).output_arg, node.attrs):
            if output.name == source.output:
                break
            port += len(types)
        return node.outputs[port]

    for original in function.node_def:
        node, waits = nodes[original.name], map(node_of, control_inputs(original))
        node.device = node.device or draft.focus.device
        earlier = [arguments[name].producer if name in arguments else nodes[name] for name in waits]
        draft.connect(node, map(value, data_inputs(original)), earlier)
    results = [value(function.ret[output.name]) for output in function.signature.output_arg]
    # TensorFlow also runs an assertion that the function does not list among its effects.
    effects = {*function.control_ret.values(), *(name for name, node in nodes.items() if node.op == "Assert")}
    return results, [nodes[name] for name in sorted(effects)]


def _copy(draft: Draft, original: Any, name: str) -> Node:
    attrs = dict(original.attr)
    attrs.pop("_class", None)  # It names nodes that a pass may drop.
    claims = decode_attr(attrs.pop("_output_shapes"), name) if "_output_shapes" in attrs else ()
    is_sum = original.op == "Add" and attrs["T"].type == DType.float32
    node = draft.new_node(name, "AddV2" if is_sum else original.op, attrs)
    node.device = original.device
    for output, claim in zip(node.outputs, claims or (), strict=False):
        output.claim = claim
    return node


def _holds_state(draft: Draft, original: Any) -> bool:
    """A copy of a table or a variable would be a new one, and empty. A TensorArray lasts for only one run."""
    if original.op in draft.functions or original.op.startswith(("TensorArray", "Stack")):
        return False
    spec = op_def(original.op)
    return spec.is_stateful and any(output.is_ref or output.dtype is DType.resource for output in spec.outputs)
