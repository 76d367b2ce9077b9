"""Spells a layer norm with five passes over its input, where Keras makes up to a dozen.

oneDNN has a kernel for it, but TensorFlow sets that up anew at each run, which costs more than it saves.
"""

from typing import Any

from aiotf._optimize.draft import FLOAT, Draft
from aiotf._optimize.patterns import matches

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


def shorten_layer_norms(draft: Draft) -> None:
    for node in draft.find("AddV2"):
        for found in matches(draft, node.name, _LAYER_NORM, {}):
            if _rewrite(draft, node, found):
                break
    draft.prune()


def _rewrite(draft: Draft, node: Any, found: dict[str, str]) -> bool:
    x, shape = found["x"], draft.shapes.get(found["x"])
    gamma, beta, epsilon = (draft.value(found[name]) for name in ("gamma", "beta", "epsilon"))
    if not shape or len(shape) < 2 or gamma is None or beta is None or epsilon is None or epsilon.ndim:
        return False
    for value in gamma, beta:
        if not 0 < value.ndim <= len(shape) or not value.size == value.shape[-1] == shape[-1]:
            return False
    scale, offset = draft.constant(node, gamma.reshape(-1)), draft.constant(node, beta.reshape(-1))

    def op(op_type: str, *operands: str, **attrs: dict[str, Any]) -> str:
        return draft.add_beside(node, op_type, operands, T=FLOAT, **attrs)

    last_axis = draft.integers(node, -1)
    centred = op("Sub", x, op("Mean", x, last_axis, keep_dims={"b": True}))
    variance = op("Mean", op("Square", centred), last_axis, keep_dims={"b": True})
    normalized = op("Mul", centred, op("Rsqrt", op("AddV2", variance, found["epsilon"])))
    draft.replace(node, "BiasAdd", [op("Mul", normalized, scale), offset], T=FLOAT)
    return True
