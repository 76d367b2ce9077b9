"""Moves large constants into variables of their own. A session holds one copy of a variable, and seven of a Const."""

from typing import NamedTuple

from aiotf._optimize.draft import Draft
from aiotf._values import protos
from aiotf._values.dtypes import Array, DType

# Smaller ones stay constants, so that TensorFlow can go on simplifying with them.
_LARGEST_CONSTANT_BYTES = 8192


class Weight(NamedTuple):
    """Feed `value` to the node `feed` and run `assign`, once, before the draft's fetches."""

    value: Array
    feed: str
    assign: str
    destroy: str


def store_weights(draft: Draft, scope: str) -> list[Weight]:
    """The last pass: it leaves every value in a NodeDef or in the result. `scope` starts the variables' names."""
    weights: list[Weight] = []
    for node in draft.own_nodes():
        if node.op != "Const" or "value" in node.attr:
            continue
        value, dtype = draft.values[node.name], {"type": node.attr["dtype"].type}
        shape = {"dim": [{"size": size} for size in value.shape]}
        if value.nbytes <= _LARGEST_CONSTANT_BYTES or dtype["type"] not in (DType.float32, DType.bfloat16):
            tensor = protos.TensorProto(dtype=dtype["type"], tensor_shape=shape, tensor_content=value.tobytes())
            node.attr["value"].tensor.CopyFrom(tensor)
            continue
        name = {"s": f"{scope}/{len(weights)}".encode()}
        handle = draft.add_beside(node, "VarHandleOp", (), dtype=dtype, shape={"shape": shape}, shared_name=name)
        if dtype["type"] == DType.bfloat16:  # which `value` has as the bits of uint16
            bits = {"type": int(DType.uint16)}
            feed = draft.add_beside(node, "Placeholder", (), dtype=bits)
            fed = draft.add_beside(node, "Bitcast", [feed], T=bits, type=dtype)
        else:
            fed = feed = draft.add_beside(node, "Placeholder", (), dtype=dtype)
        assign = draft.add_beside(node, "AssignVariableOp", [handle, fed], dtype=dtype)
        weights.append(Weight(value, feed, assign, draft.add_beside(node, "DestroyResourceOp", [handle])))
        draft.replace(node, "ReadVariableOp", [handle], dtype=dtype)
    draft.values.clear()
    return weights
