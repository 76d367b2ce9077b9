"""Names oneDNN's fused kernel for each convolution or dense layer, with its bias and activation.

TensorFlow picks the same kernels by itself. But it lets one keep its weights in oneDNN's layout only if they are a
Const node, and a session holds seven copies of each of those. Named here, the kernel can be told that the
weights never change although they are in a variable.

The convolution's kernel can also add a residual. It must not, since two runs of that kernel at once corrupt the heap.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.onednn import KERNELS
from aiotf._optimize.patterns import ELEMENTWISE, matches
from aiotf._optimize.products import affine_steps, own_weights
from aiotf._optimize.rules import attempt, require
from aiotf._optimize.trials import Offer
from aiotf._util.toposort import needs_first


def _gelu(twice_the_gate: Any) -> list[Any]:
    half = [("Mul", ("Mul", "x", 0.5), twice_the_gate), ("Mul", "x", ("Mul", twice_the_gate, 0.5))]
    return [*half, ("Mul", ("Mul", "x", twice_the_gate), 0.5)]


def _over(x: Any, divisor: float) -> list[Any]:
    return [("Mul", x, 1 / divisor), ("RealDiv", x, divisor)]


_ROOT_2 = math.sqrt(2)
_CUBIC = ("AddV2", "x", ("Mul", ("Pow", "x", 3.0), 0.044715))
_RELUS = {name: (name, "x") for name in ("Relu", "Relu6", "Elu")}
_RAMP = ("Relu6", ("AddV2", "x", 3.0))
_HARD_SWISH = {"_FusedHardSwish": [("Mul", "x", _over(_RAMP, 6.0)), *_over(("Mul", "x", _RAMP), 6.0)]}
_LEAKY = {"LeakyRelu": ("LeakyRelu", "x")}
# By the names that each kernel has for them in TensorFlow 2.16.
_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "Conv2D": _RELUS | _LEAKY | _HARD_SWISH | {"_MklSwish": ("Mul", "x", ("Sigmoid", ["x", ("Mul", "x", 1.0)]))},
    "DepthwiseConv2dNative": _RELUS | _HARD_SWISH,
    "MatMul": {
        **_RELUS,
        "GeluApproximate": _gelu(("AddV2", ("Tanh", ("Mul", _CUBIC, math.sqrt(2 / math.pi))), 1.0)),
        "GeluExact": _gelu([("AddV2", ("Erf", _over("x", _ROOT_2)), 1.0), ("Erfc", _over(("Neg", "x"), _ROOT_2))]),
    },
}
_LONGEST_ACTIVATION = 8  # in nodes


def use_onednn_kernels(draft: Draft, choose: Callable[[list[Offer]], list[Offer]] = list) -> None:
    """`choose` gets an offer for each layer that has a kernel, and returns those to take."""
    offers = []
    for node in draft.own_nodes():
        if node.op in KERNELS and node.is_plain_float:
            draft.focus = node
            with attempt("use_onednn_kernels", node):
                offers.append(_offer(draft, node))
    for offer in choose(offers):
        draft.replace(offer.usual, offer.other)


def _offer(draft: Draft, node: Node) -> Offer:
    weights, layout = own_weights(node)
    attrs: dict[str, Any] = {**node.attrs, "num_args": 1, "is_filter_const": True, "fused_ops": ["BiasAdd"]}
    if node.op == "MatMul":
        require(not node.attr("transpose_a"), "its input is transposed")
        # The kernel keeps only the layout that its first run wanted. Unless the weights come transposed, one
        # row wants another layout than several do, and each such run then takes twice as long. As a 1x1
        # convolution it would be a fifth faster for its first run's rows, and up to five times slower for others.
        weights, attrs["transpose_b"] = weights if node.attr("transpose_b") else weights.T, True
    steps = affine_steps(node, weights, layout)[:2]
    end, _, bias = steps[-1] if steps[-1].end.producer.op in ("BiasAdd", "AddV2") else steps[0]
    # The convolution's kernel has more activations than the depthwise one, and is as fast with a group a channel.
    may_group = node.op == "DepthwiseConv2dNative" and weights.shape[3] == 1 and set(node.attr("dilations")) == {1}
    op = node.op
    with attempt("The search for an activation", node):
        if activation := _activation_of(end, _ACTIVATIONS["Conv2D" if may_group else op]):
            name, end = activation
            attrs.update(fused_ops=["BiasAdd", name], leakyrelu_alpha=end.producer.attr("alpha", 0.2))
            if name not in _ACTIVATIONS[op]:
                op, weights = "Conv2D", weights.swapaxes(2, 3)
    kernel = draft.definition(KERNELS[op])
    known = {attr.name: attrs[attr.name] for attr in kernel.attr if attr.name in attrs}
    operands = node.inputs[0], weights, bias.astype(np.float32)
    return Offer(node, end, draft.add(kernel.name, *operands, **known, _kernel="MklNameChangeOp"))


def _activation_of(x: Value, activations: dict[str, Any]) -> tuple[str, Value] | None:
    """An activation of `x`, by its name and its result."""
    end = x
    for _ in range(_LONGEST_ACTIVATION):
        if end.users[0].op not in ELEMENTWISE:
            break
        end = end.users[0].output
        for name, pattern in activations.items():
            if next(matches(end, pattern, {"x": x}), None):
                inside = needs_first([end.producer], lambda node: () if node is x.producer else node.needs())
                users = {user for node in inside[:-1] if node.op != "Const" for user in node.output.users}
                require(users.issubset(inside), "another node needs the activation's input or a part of it")
                return name, end
    return None
