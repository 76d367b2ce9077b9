"""The optimizing passes, in their order."""

import hashlib

from aiotf._optimize.draft import Draft
from aiotf._optimize.passes.bfloat16 import use_bfloat16
from aiotf._optimize.passes.delay_reshapes import delay_reshapes
from aiotf._optimize.passes.dense_layers import dense_layers_as_matmuls
from aiotf._optimize.passes.fold_constants import fold_constants
from aiotf._optimize.passes.fold_padding import fold_padding
from aiotf._optimize.passes.fold_scales import fold_scales
from aiotf._optimize.passes.freeze import freeze
from aiotf._optimize.passes.hoist_strides import hoist_strides
from aiotf._optimize.passes.inline import inline_calls
from aiotf._optimize.passes.layer_norms import shorten_layer_norms
from aiotf._optimize.passes.onednn_kernels import use_onednn_kernels
from aiotf._optimize.passes.simplify import simplify
from aiotf._program.references import Reference
from aiotf._values.dtypes import Array


def flatten(draft: Draft, *, trust_shapes: bool) -> None:
    """The passes that need no weights. They show which variables the others need.

    Without `trust_shapes`, feeds may break their static shapes. Then only an image's channels are relied on.
    """
    inline_calls(draft)
    if not trust_shapes:
        images = {tensor: shape for tensor, shape in draft.shapes.items() if shape and len(shape) > 3}
        draft.shapes = {tensor: (*[None] * (len(shape) - 1), shape[-1]) for tensor, shape in images.items()}
    simplify(draft)


def optimize(draft: Draft, variables: dict[str, Array], *, onednn: bool, bfloat16: bool) -> None:
    """The passes for a flattened draft. With `onednn`, the result may use ops that only oneDNN has.

    It empties `variables`, so that each weight is let go as soon as it has been folded.
    """
    freeze(draft, variables)
    variables.clear()
    simplify(draft)
    fold_constants(draft)
    shorten_layer_norms(draft)
    dense_layers_as_matmuls(draft)
    delay_reshapes(draft)
    fold_scales(draft)
    fold_padding(draft)
    hoist_strides(draft)
    if onednn:
        use_onednn_kernels(draft)
    if bfloat16:
        use_bfloat16(draft)


def fingerprint(draft: Draft) -> bytes:
    """The same for two flattened drafts that do the same to their feeds, whatever they call their own nodes."""
    numbers = {node.name: number for number, node in enumerate(draft.own_nodes())}

    def described(text: str) -> object:
        source = Reference.parse(text)
        origin = ("feed", draft.feeds.index(text)) if text in draft.feeds else numbers.get(source.node, source.node)
        return origin, source.port, draft.shapes.get(text)

    digest = hashlib.sha256(repr((len(draft.feeds), list(map(described, draft.fetches)))).encode())
    for node in draft.own_nodes():
        digest.update(repr((node.op, node.device, list(map(described, node.input)))).encode())
        for key in sorted(node.attr):
            digest.update(key.encode() + node.attr[key].SerializeToString(deterministic=True))
    return digest.digest()
