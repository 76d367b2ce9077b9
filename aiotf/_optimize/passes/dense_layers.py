"""Writes each product with constant weights as a MatMul of two matrices.

That is the only form whose weights oneDNN packs once, and that TensorFlow fuses with a bias and an activation.
Keras applies a dense layer to a sequence as an Einsum or a BatchMatMulV2.
"""

import math
import re

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node
from aiotf._optimize.rules import given, require, rule

# Such as "abc,cde->abde": the weights' first axes are the input's last, and their others take those axes' place.
_PROJECTION = re.compile(r"(?P<kept>(?:\.\.\.)?\w*?)(?P<summed>\w+),(?P=summed)(?P<made>\w+)->(?P=kept)(?P=made)")


@rule("Einsum", "BatchMatMulV2")
def dense_layers_as_matmuls(draft: Draft, node: Node) -> None:
    x, operand = node.inputs[0], node.inputs[-1]
    weights = given(operand.constant, "its weights are not constant")
    require(len(operand.users) == 1, "its weights are shared")
    require(weights.size, "its weights are empty")
    if node.op == "Einsum":
        parts = given(_PROJECTION.fullmatch(node.attr("equation")), "its equation is not a dense layer's")
        labels = "".join(parts.groups()).lstrip(".")
        require(len(set(labels)) == len(labels), "its equation repeats a label")
        summed = len(parts["summed"])
    else:
        require(weights.ndim == 2, "it has a matrix of weights for each row")
        require(not node.attr("adj_x"), "its input is transposed")
        weights, summed = weights.T if node.attr("adj_y") else weights, 1
    shape = given(x.shape, "its input's rank is not proven")
    # A Reshape takes any input with the right count of elements, where the product would refuse it.
    if shape[-summed:] != weights.shape[:summed]:
        x = draft.add("EnsureShape", x, shape=(*shape[:-summed], *weights.shape[:summed]))
    width, made = math.prod(weights.shape[:summed]), weights.shape[summed:]
    product = draft.add("MatMul", draft.add("Reshape", x, [-1, width]), weights.reshape(width, -1))
    kept = draft.add("StridedSlice", draft.add("Shape", x), [0], [-summed], [1])
    draft.replace(node.output, draft.add("Reshape", product, draft.add("ConcatV2", kept, made, 0)))
