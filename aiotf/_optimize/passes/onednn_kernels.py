"""Names oneDNN's fused kernel for each convolution or dense layer, with its bias and activation.

TensorFlow picks the same kernels by itself. But it lets one keep its weights in oneDNN's layout only if they are a
Const node, and a session holds seven copies of each of those. Named here, the kernel can be told that the
weights never change although they are in a variable.

The convolution's kernel can also add a residual. It must not, as `stop_checks` explains.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiotf._ops.registry import op_def
from aiotf._optimize.draft import FLOAT, Draft, is_channels_last, is_plain_float
from aiotf._optimize.passes.delay_reshapes import ELEMENTWISE
from aiotf._optimize.passes.fold_scales import channel_layout
from aiotf._optimize.patterns import matches
from aiotf._util.toposort import needs_first
from aiotf._values.dtypes import Shape

KERNELS = {
    "Conv2D": "_MklNativeFusedConv2D",
    "DepthwiseConv2dNative": "_MklNativeFusedDepthwiseConv2dNative",
    "MatMul": "_MklNativeFusedMatMul",
}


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


def use_onednn_kernels(draft: Draft) -> None:
    uses = draft.uses()
    for node in draft.find(*KERNELS):
        # Each kernel keeps a copy of its weights, so those that an unrolled loop shares would be held many times.
        weights = draft.value(node.input[1]) if len(uses[node.input[1]]) == 1 else None
        if weights is None or (layout := channel_layout(draft, node, weights)) is None:
            continue
        if node.op == "MatMul":
            if node.attr["transpose_a"].b:
                continue
            # The kernel keeps only the layout that its first run wanted. Unless the weights come transposed, one
            # row wants another layout than several do, and each such run then takes twice as long.
            if not node.attr["transpose_b"].b:
                node.input[1], node.attr["transpose_b"].b = draft.constant(node, weights.T), True
        elif not _window_always_fits(node, weights.shape, draft.shapes.get(node.input[0])):
            continue
        last, steps, channels = node, ["BiasAdd"], math.prod(layout)
        user = _sole_user(node, uses, "BiasAdd")
        if user is not None and (bias := draft.value(user.input[1])) is not None and bias.shape == (channels,):
            last, operands = user, [user.input[1]]
        else:
            operands = [draft.constant(node, np.zeros(channels, np.float32))]
        for name, end in _activations_of(draft, last, _ACTIVATIONS[node.op], uses):
            last, steps = end, [*steps, name]
            break
        _replace(draft, node, last, steps, operands)
    draft.prune()


def _window_always_fits(node: Any, window: tuple[int, ...], image: Shape) -> bool:
    """Where the output should be empty, the kernel returns unwritten memory in the shape of its input."""
    if node.attr["padding"].s == b"SAME":
        return True
    paddings = node.attr["explicit_paddings"].list.i if node.attr["padding"].s == b"EXPLICIT" else [0] * 8
    for axis in 1, 2:
        smallest = ((image and image[axis]) or 1) + sum(paddings[2 * axis : 2 * axis + 2])
        if smallest <= (window[axis - 1] - 1) * node.attr["dilations"].list.i[axis]:
            return False
    return True


def _sole_user(node: Any, uses: dict[str, list[Any]], op: str) -> Any:
    user, *others = uses[node.name]
    return user if not others and user.op == op and is_plain_float(user) and is_channels_last(user) else None


def _activations_of(
    draft: Draft, x: Any, activations: dict[str, Any], uses: dict[str, list[Any]]
) -> Iterator[tuple[str, Any]]:
    """An activation that is all that uses `x`, by its name and its last node."""
    end = x
    for _ in range(_LONGEST_ACTIVATION):
        end = uses[end.name][0]
        if end.op not in ELEMENTWISE:
            return
        for name, pattern in activations.items():
            if next(matches(draft, end.name, pattern, {"x": x.name}), None):
                inside = needs_first([end.name], lambda name: () if name == x.name else draft.nodes[name].input)
                computed = [name for name in inside[:-1] if not draft.is_constant(name)]
                if all(user.name in inside for name in computed for user in uses[name]):
                    yield name, end


def _replace(draft: Draft, product: Any, last: Any, steps: list[str], operands: list[str]) -> None:
    kernel = op_def(KERNELS[product.op])
    attrs = {
        **product.attr,
        "num_args": {"i": len(operands)},
        "TArgs": {"list": {"type": [FLOAT["type"]] * len(operands)}},
        "fused_ops": {"list": {"s": [step.encode() for step in steps]}},
        "is_filter_const": {"b": True},
    }
    if last.op == "LeakyRelu":
        attrs["leakyrelu_alpha"] = last.attr["alpha"]
    known = {key: value for key, value in attrs.items() if key in kernel.attrs}
    draft.replace(last, kernel.name, [*product.input, *operands], **known, _kernel={"s": b"MklNameChangeOp"})
