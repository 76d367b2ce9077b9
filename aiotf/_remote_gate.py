"""The gate's switchboard for a session on a cluster.

A worker shares variables among its sessions by name, so a table of queues in a variable would let one session
stop another's run. Here each run picks from the queues themselves, which costs little beside a round trip.
"""

import struct
from collections.abc import Sequence
from typing import Any

from aiotf._dtypes import DType
from aiotf._gate import Switchboard, _add
from aiotf._graph import Graph
from aiotf._operation import Operation, Output


class _Boards(dict[int, list[int]]):
    """Slots -> operations by address, as whatever a graph keeps must not refer back to it."""


def switchboard(graph: Graph, slots: int) -> Switchboard:
    with graph._lock:
        known = graph._extension(_Boards)
        if slots not in known:
            known[slots] = [operation._pointer for operation in _build(graph, slots)]
        watch, send, drain, *sources = (Operation(graph, pointer) for pointer in known[slots])
    slot, queue, one, stops, clear = (Output(source, 0) for source in sources)
    return Switchboard(slot, queue, one, watch, stops, clear, (send, drain))


def _build(graph: Graph, slots: int) -> list[Operation]:
    def value(op_type: str, *inputs: Output | Sequence[Output], **attrs: Any) -> Output:
        return Output(_add(graph, op_type, *inputs, **attrs), 0)

    int32 = {"type": int(DType.int32)}
    scalar: dict[str, Any] = {"shape": {}}
    tokens = {"list": {"type": [int(DType.int32)]}}
    zero, one = (
        value("Const", dtype=int32, value={"tensor": {"dtype": 3, "tensor_content": struct.pack("=i", number)}})
        for number in (0, 1)
    )
    slot, stops, clear = (value("Placeholder", dtype=int32, shape=scalar) for _ in range(3))
    queues = [value("FIFOQueueV2", component_types=tokens, shapes={"list": {"shape": [{}]}}) for _ in range(slots)]
    queue = value("Gather", value("Pack", queues), slot)
    watch = _add(graph, "FloorDiv", one, value("QueueDequeueV2", queue, component_types=tokens))
    send = _add(graph, "QueueEnqueueManyV2", queue, [value("Fill", value("Pack", [stops]), zero)])
    stale = value("Mul", clear, value("QueueSizeV2", queue))
    drain = _add(graph, "QueueDequeueManyV2", queue, stale, component_types=tokens)
    return [watch, send, drain, slot.op, queue.op, one.op, stops.op, clear.op]
