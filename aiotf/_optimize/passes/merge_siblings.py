"""Makes one dense layer of those that have the same input, as a transformer's query, key and value do.

Each kernel that is saved would have had to be looked up and shared out among the threads.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.patterns import ELEMENTWISE
from aiotf._optimize.products import affine_steps, own_weights
from aiotf._optimize.rules import attempt, require
from aiotf._values.dtypes import Array

# These are on the way from a sequence to the matrix of its rows. Each dense layer has its own, of the same operands.
_RESHAPING = frozenset({"Reshape", "Transpose", "Shape", "GatherV2", "Prod", "Pack", "ConcatV2"})
_LONGEST_WAY = 6


class _Layer(NamedTuple):
    product: Node
    weights: Array
    bias: Array
    end: Value  # the product, or its sum with the bias


def merge_siblings(draft: Draft) -> None:
    families: dict[object, list[_Layer]] = defaultdict(list)
    for node in draft.own_nodes():
        if node.op == "MatMul" and node.is_plain_float:
            with attempt("merge_siblings", node):
                weights, layout = own_weights(node)
                require(not node.attr("transpose_b"), "its weights are transposed")
                steps = affine_steps(node, weights, layout)[:2]
                end, _, bias = steps[-1] if steps[-1].end.producer.op == "BiasAdd" else steps[0]
                require(all(user.op not in ELEMENTWISE for user in end.users), "an activation could be fused with it")
                key = _recipe(node.inputs[0], _LONGEST_WAY), _form(node), len(weights)
                families[key].append(_Layer(node, weights, bias, end))
    while families:
        if len(layers := families.popitem()[1]) > 1:
            _merge(draft, layers)
            draft.sweep()


def _merge(draft: Draft, layers: list[_Layer]) -> None:
    draft.focus = first = layers[0].product
    product = draft.like(first, first.inputs[0], np.concatenate([layer.weights for layer in layers], 1))
    merged = draft.add("BiasAdd", product, np.concatenate([layer.bias for layer in layers]).astype(np.float32))
    split = draft.add_node("SplitV", merged, [len(layer.bias) for layer in layers], 1, num_split=len(layers))
    for layer, part in zip(layers, split.outputs, strict=True):
        draft.replace(layer.end, part)


def _form(node: Node) -> object:
    return node.op, node.device, *((key, node.attrs[key].SerializeToString()) for key in sorted(node.attrs))


def _recipe(value: Value, depth: int) -> object:
    """Equal for two values that are reshaped alike from one tensor."""
    node = value.producer
    if value.constant is not None and value.constant.dtype.kind == "i":
        return value.dtype, value.shape, value.constant.tobytes()
    if node.op in _RESHAPING and not node.waits and depth:
        return _form(node), *(_recipe(operand, depth - 1) for operand in node.inputs)
    return value
