"""Spells a layer norm with five passes over its input, where Keras makes up to a dozen.

oneDNN has a kernel for it, but TensorFlow sets that up anew at each run, which costs more than it saves.
"""

from typing import Any

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.patterns import matches
from aiotf._optimize.rules import attempt, given, require, rule

# The spellings of Keras, and of those who write their own. The mean of the squares less the square of the mean is left
# alone: it loses so many digits on a row with a large mean that any other formula gives another answer.
_MEAN = ("Mean", "x")
_CENTRED = ("Sub", "x", _MEAN)
_VARIANCES: list[Any] = [
    ("Mean", [("SquaredDifference", "x", _MEAN), ("Square", _CENTRED)]),
    ("Sub", ("Mean", ("Square", _CENTRED)), ("Square", ("Mean", _CENTRED))),
]
_RSQRT = ("Rsqrt", ("AddV2", [*_VARIANCES, ("Maximum", _VARIANCES, 0.0)], "epsilon"))
_SCALE = ("Mul", _RSQRT, "gamma")
_OFFSET = [("Sub", "beta", ("Mul", _MEAN, _SCALE)), ("AddV2", ("Mul", ("Neg", _MEAN), _SCALE), "beta")]
_LAYER_NORM = [
    ("AddV2", [("Mul", _CENTRED, _SCALE), ("Mul", ("Mul", _CENTRED, _RSQRT), "gamma")], "beta"),
    ("AddV2", ("Mul", "x", _SCALE), _OFFSET),
]


@rule("AddV2")
def shorten_layer_norms(draft: Draft, node: Node) -> None:
    for found in matches(node.output, _LAYER_NORM, {}):
        with attempt("shorten_layer_norms", node):
            draft.replace(node.output, _layer_norm(draft, found))
            return


def _layer_norm(draft: Draft, found: dict[str, Value]) -> Value:
    x, rank = found["x"], found["x"].rank or 0
    require(rank >= 2, "its input is not proven to have rows")
    gamma, beta = (given(found[name].constant, "its weights are not constant") for name in ("gamma", "beta"))
    for weights in gamma, beta:
        require(weights.ndim <= rank, "its weights add an axis")
        require(weights.shape[-1:] == (weights.size,) == (x.size(-1),), "its weights are not one for each channel")
    centred = draft.add("Sub", x, draft.add("Mean", x, -1, keep_dims=True))
    variance = draft.add("Mean", draft.add("Square", centred), -1, keep_dims=True)
    normalized = draft.add("Mul", centred, draft.add("Rsqrt", draft.add("AddV2", variance, found["epsilon"])))
    return draft.add("BiasAdd", draft.add("Mul", normalized, gamma.reshape(-1)), beta.reshape(-1))
