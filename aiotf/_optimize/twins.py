"""Finds the signatures that compute the same, so that they share one optimized plan.

Keras exports each function under two names. Hugging Face exports one for int32 ids, and one that first casts int64
ids to int32. A plan casts each feed to its own type as it copies it, so those two are twins as well.
"""

import hashlib

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._values.dtypes import DType


def fingerprint(draft: Draft) -> bytes:
    """The same for two flattened drafts that do the same to their feeds, whatever they call their own nodes."""
    uses = [[user.output for user in feed.users] if _is_only_narrowed(feed) else [feed] for feed in draft.feeds]
    feeds = {value: position for position, values in enumerate(uses) for value in values}
    nodes = [node for node in draft.own_nodes() if not (node.op == "Cast" and node.output in feeds)]
    numbers = {node: number for number, node in enumerate(nodes)}

    def described(value: Value) -> object:
        if value in feeds:
            return feeds[value]
        return numbers.get(value.producer, value.producer.name), value.port, value.claim

    kinds = [(values[0].dtype, feed.claim) for values, feed in zip(uses, draft.feeds, strict=True)]
    digest = hashlib.sha256(repr((kinds, list(map(described, draft.fetches)))).encode())
    for node in nodes:
        waits = [numbers.get(earlier, earlier.name) for earlier in node.waits]
        digest.update(repr((node.op, node.device, list(map(described, node.inputs)), waits)).encode())
        for key in () if _is_message(node) else sorted(node.attrs):
            digest.update(key.encode() + node.attrs[key].SerializeToString(deterministic=True))
        if node.is_new and node.op == "Const" and node.output.array is not None:
            digest.update(repr(node.output.shape).encode() + node.output.array.tobytes())
    return digest.digest()


def _is_only_narrowed(feed: Value) -> bool:
    casts = [user for user in feed.users if user.op == "Cast" and user.output.dtype == DType.int32 and not user.waits]
    return feed.dtype == DType.int64 and casts == feed.users != []


def _is_message(node: Node) -> bool:
    """Whether it is the text of an assertion, which names the tensors that it is about."""
    return node.op == "Const" and node.output.dtype == DType.string and all(x.op == "Assert" for x in node.output.users)
