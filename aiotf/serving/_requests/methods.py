"""What the methods mean, over REST and gRPC alike: which signatures suit them, and how their outputs are read."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiotf import DType, Signature
from aiotf.errors import InvalidArgumentError
from aiotf.serving._requests.limits import Claim

Tensors = Mapping[str, NDArray[Any]]


class ParsedRequest(NamedTuple):
    """What a request asks of the model, and the function that makes the response from the model's outputs."""

    signature: str
    inputs: Tensors
    respond: Callable[[Tensors], bytes]


def require_takes_examples(method: str, name: str, signature: Signature) -> None:
    """Refuse a signature that does not suit Classify or Regress. TF 2 gives every one the same method name."""
    wanted = ("classes", "scores") if method == "classify" else ("outputs",)
    examples = signature.inputs.get("inputs")
    if examples is None or examples.dtype is not DType.string or signature.outputs.keys().isdisjoint(wanted):
        raise InvalidArgumentError(
            f"The signature {name!r} does not suit :{method}, which needs the string input 'inputs' and the output "
            f'{" or ".join(map(repr, wanted))}. Use :predict, or another "signature_name".'
        )


def claim_context(context: bytes, count: int, claim: Claim) -> None:
    """Count `count` copies of a context. One goes before each example, since joined messages parse as merged."""
    if len(context) * count > (limit := claim.limits.max_body_bytes):
        raise InvalidArgumentError(f"The context, repeated for each example, is over the limit of {limit:,} bytes.")
    claim.grow_to(len(context) * count)


def classes_and_scores(count: int, outputs: Tensors) -> tuple[NDArray[Any], NDArray[Any]]:
    """Both have the shape (count, classes). If the signature lacks one, it is filled with empty labels or zeros."""
    shapes = [outputs[name].shape for name in ("classes", "scores") if name in outputs]
    if shapes[0] != shapes[-1] or len(shapes[0]) != 2 or shapes[0][0] != count:
        raise InvalidArgumentError(f"Classes and scores must have the shape ({count}, classes), but have {shapes}.")
    return outputs.get("classes", np.full(shapes[0], b"", object)), outputs.get("scores", np.zeros(shapes[0]))


def regressions(count: int, outputs: Tensors) -> NDArray[Any]:
    values = outputs["outputs"]
    if values.shape not in ((count,), (count, 1)):
        raise InvalidArgumentError(f"A regression gives one value an example, but {count} gave shape {values.shape}.")
    return values.reshape(count)
