"""The optimizing passes, in their order."""

import hashlib

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Value
from aiotf._optimize.passes.check_claims import check_claims
from aiotf._optimize.passes.delay_reshapes import delay_reshapes
from aiotf._optimize.passes.dense_layers import dense_layers_as_matmuls
from aiotf._optimize.passes.fold_constants import fold_constants
from aiotf._optimize.passes.fold_padding import fold_padding
from aiotf._optimize.passes.fold_scales import fold_scales
from aiotf._optimize.passes.grouped_convolutions import groups_as_depthwise, keep_groups_unfused
from aiotf._optimize.passes.hoist_strides import hoist_strides
from aiotf._optimize.passes.inline import inline_calls
from aiotf._optimize.passes.layer_norms import shorten_layer_norms
from aiotf._optimize.passes.recurrences import shorten_recurrences
from aiotf._optimize.passes.simplify import simplify
from aiotf._optimize.passes.transposed_convolutions import delay_depth_to_space, transposed_as_convolutions
from aiotf._optimize.rules import Pass

# These need no weights. They show which variables to freeze, and which signatures compute the same.
FLATTENING: list[Pass] = [inline_calls, simplify, shorten_recurrences]
# These follow the freezing, and make only ops that every TensorFlow has. The choice of kernels comes after them.
FOLDING: list[Pass] = [
    simplify,
    fold_constants,
    check_claims,
    shorten_layer_norms,
    dense_layers_as_matmuls,
    groups_as_depthwise,
    transposed_as_convolutions,
    delay_depth_to_space,
    delay_reshapes,
    fold_scales,
    fold_padding,
    hoist_strides,
    keep_groups_unfused,
]


def fingerprint(draft: Draft) -> bytes:
    """The same for two flattened drafts that do the same to their feeds, whatever they call their own nodes."""
    nodes = draft.own_nodes()
    numbers = {node: number for number, node in enumerate(nodes)}
    feeds = {feed: position for position, feed in enumerate(draft.feeds)}

    def described(value: Value) -> object:
        return feeds.get(value, (numbers.get(value.producer, value.producer.name), value.port)), value.claim

    ends = [(feed.dtype, feed.claim) for feed in feeds], list(map(described, draft.fetches))
    digest = hashlib.sha256(repr(ends).encode())
    for node in nodes:
        waits = [numbers.get(earlier, earlier.name) for earlier in node.waits]
        digest.update(repr((node.op, node.device, list(map(described, node.inputs)), waits)).encode())
        # The message of a check that a pass added names the signature's own call.
        is_message = node.is_new and [user.op for output in node.outputs for user in output.users] == ["Assert"]
        for key in () if is_message and node.op == "Const" else sorted(node.attrs):
            digest.update(key.encode() + node.attrs[key].SerializeToString(deterministic=True))
        if node.is_new and node.op == "Const" and node.output.array is not None:
            digest.update(repr(node.output.shape).encode() + node.output.array.tobytes())
    return digest.digest()
