"""Spells a layer norm with five passes over its input, where Keras makes up to a dozen.

oneDNN has a kernel for it, but TensorFlow sets that up anew at each run, which costs more than it saves.
"""

from typing import Any

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.patterns import matches
from aiotf._optimize.products import LARGEST_OFFSET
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
_CENTRING_FIRST = ("AddV2", [("Mul", _CENTRED, _SCALE), ("Mul", ("Mul", _CENTRED, _RSQRT), "gamma")], "beta")
_SCALING_FIRST = ("AddV2", ("Mul", "x", _SCALE), _OFFSET)


@rule("AddV2")
def shorten_layer_norms(draft: Draft, node: Node) -> None:
    for pattern in _CENTRING_FIRST, _SCALING_FIRST:
        for found in matches(node.output, pattern, {}):
            with attempt("shorten_layer_norms", node):
                draft.replace(node.output, _layer_norm(draft, found, loses_digits=pattern is _SCALING_FIRST))
                return


def _layer_norm(draft: Draft, found: dict[str, Value], loses_digits: bool) -> Value:
    x, rank = found["x"], found["x"].rank or 0
    require(rank >= 2, "its input is not proven to have rows")
    gamma, beta = (given(found[name].constant, "its weights are not constant") for name in ("gamma", "beta"))
    for weights in gamma, beta:
        require(weights.ndim <= rank, "its weights add an axis")
        require(weights.shape[-1:] == (weights.size,) == (x.size(-1),), "its weights are not one for each channel")
    mean = draft.add("Mean", x, -1, keep_dims=True)
    centred = draft.add("Sub", x, mean)
    variance = draft.add("Mean", draft.add("Square", centred), -1, keep_dims=True)
    scale = draft.add("Rsqrt", draft.add("AddV2", variance, found["epsilon"]))
    if loses_digits:
        # Scaling before centring rounds a nearly constant row coarsely, and the answer must be the saved model's.
        is_near = draft.add("Less", draft.add("Abs", draft.add("Mul", mean, scale)), float(LARGEST_OFFSET))
        draft.check_in_run(is_near, "a row is nearly constant")
    return draft.add("BiasAdd", draft.add("Mul", draft.add("Mul", centred, scale), gamma.reshape(-1)), beta.reshape(-1))
