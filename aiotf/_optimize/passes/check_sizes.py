"""Makes sure that no rewritten layer gets an empty tensor, or an image that is smaller than its window.

A kernel of oneDNN then fails, or returns unwritten memory in the shape of its input. And a convolution that has taken
over a stride or some padding may accept a size that the model as saved refuses.
"""

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.onednn import KERNELS
from aiotf._optimize.patterns import ELEMENTWISE

_WINDOWED = frozenset({"Conv2D", "DepthwiseConv2dNative", "AvgPool", "MaxPool", *KERNELS.values()})
# These give some element if their first input has one.
_KEEP_FIRST = frozenset(
    {"Reshape", "Squeeze", "ExpandDims", "Transpose", "Identity", "EnsureShape", "Cast", "Pad", "MirrorPad", "Softmax"}
    | {"Mean", "Sum", "Max", "Rsqrt", "Sqrt", "Exp", "ResizeBilinear", "ResizeNearestNeighbor", "FusedBatchNormV3"}
)
# And these if all of their inputs have.
_KEEP_ALL = ELEMENTWISE | {"Maximum", "Minimum", "SelectV2", "MatMul", "BatchMatMulV2", "Einsum"}


def check_sizes(draft: Draft) -> None:
    """It adds a check to the run wherever the sizes are not proven."""
    filled: set[Value] = set()

    def is_filled(value: Value) -> bool:
        return value in filled or (value.shape is not None and all(value.shape))

    for node in draft.own_nodes():
        if node.op in _WINDOWED and node.is_channels_last:
            x, least = node.inputs[0], _least_sizes(node)
            fits = is_filled(x) and all((x.size(axis) or 1) >= size for axis, size in enumerate(least))
            if not fits and node.is_new:
                draft.focus = node
                large_enough = draft.add("GreaterEqual", draft.add("Shape", x), least)
                check = draft.check_in_run(large_enough, "its input is empty, or smaller than its window")
                # TensorFlow's own kernels come to no harm meanwhile, and it fuses none that has a control input.
                if fits := "_kernel" in node.attrs:
                    draft.connect(node, node.inputs, [*node.waits, check])
        elif node.op == "ConcatV2":
            fits = any(map(is_filled, node.inputs[:-1]))
        elif node.op in _KEEP_FIRST:
            fits = is_filled(node.inputs[0])
        else:
            fits = node.op in _KEEP_ALL and all(map(is_filled, node.inputs))
        if fits:
            filled.add(node.output)


def _least_sizes(node: Node) -> list[int]:
    """For each axis of the input, the smallest size that gives an output."""
    if node.op == KERNELS["MatMul"]:
        return [1, 1]
    if node.attr("padding") == "SAME":
        return [1, 1, 1, 1]
    paddings, dilations = node.attr("explicit_paddings") or [0] * 8, node.attr("dilations", [1] * 4)
    window = node.attr("ksize")[1:3] if "ksize" in node.attrs else [node.inputs[1].size(axis) or 1 for axis in (0, 1)]
    spans = [(window[axis - 1] - 1) * dilations[axis] + 1 - sum(paddings[2 * axis : 2 * axis + 2]) for axis in (1, 2)]
    return [1, *(max(span, 1) for span in spans), 1]
