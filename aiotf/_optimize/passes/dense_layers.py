"""Writes each product with constant weights as a MatMul of two matrices.

That is the only form whose weights oneDNN packs once, and that TensorFlow fuses with a bias and an activation.
Keras applies a dense layer to a sequence as an Einsum or a BatchMatMulV2.
"""

import math
import re
from typing import Any

from aiotf._optimize.draft import FLOAT, INT, Draft

# Such as "abc,cde->abde": the weights' first axes are the input's last, and their others take those axes' place.
_PROJECTION = re.compile(r"(?P<kept>(?:\.\.\.)?\w*?)(?P<summed>\w+),(?P=summed)(?P<made>\w+)->(?P=kept)(?P=made)")


def dense_layers_as_matmuls(draft: Draft) -> None:
    uses = draft.uses()
    for node in draft.find("Einsum", "BatchMatMulV2"):
        if len(node.input) != 2 or len(uses[node.input[1]]) != 1:
            continue
        x, weights = node.input[0], draft.value(node.input[1])
        if weights is None or not weights.size or not (summed := _summed_axes(node, weights.ndim)):
            continue
        if node.op == "BatchMatMulV2" and node.attr["adj_y"].b:
            weights = weights.T
        width, made = math.prod(weights.shape[:summed]), weights.shape[summed:]
        rows = draft.add_beside(node, "Reshape", [x, draft.integers(node, [-1, width])], T=FLOAT)
        product = draft.add_beside(node, "MatMul", [rows, draft.constant(node, weights.reshape(width, -1))], T=FLOAT)
        bounds = [draft.integers(node, [bound]) for bound in (0, -summed, 1)]
        shape = draft.add_beside(node, "Shape", [x], T=FLOAT)
        kept = draft.add_beside(node, "StridedSlice", [shape, *bounds], T=INT, Index=INT)
        parts = [kept, draft.integers(node, made), draft.integers(node, 0)]
        draft.replace(node, "Reshape", [product, draft.add_beside(node, "ConcatV2", parts, T=INT, N={"i": 2})], T=FLOAT)
    draft.prune()


def _summed_axes(node: Any, weights_rank: int) -> int:
    """How many of the input's last axes the product sums over, or 0 if it is not a dense layer."""
    if node.op == "BatchMatMulV2":
        return int(weights_rank == 2 and not node.attr["adj_x"].b)
    parts = _PROJECTION.fullmatch(node.attr["equation"].s.decode())
    if parts is None:
        return 0
    labels = "".join(parts.groups()).lstrip(".")
    return len(parts["summed"]) if len(set(labels)) == len(labels) else 0
