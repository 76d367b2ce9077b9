"""Hidden nodes that stop a run which no flag can: one that waits in a blocking op, or runs on another machine.

Such a run has two more targets. One waits for a token on a private queue and divides by it. The other sends
the token 1 once the real work is done. To stop the run, another thread sends 0 first: the division fails,
and TensorFlow cancels that run alone, in its blocking ops and at its next loop iteration.

Each concurrent run has a queue of its own, which it picks by a fed slot number. So one set of nodes serves
them all, and TensorFlow optimizes the run once.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from aiotf._graph.analysis import calls_functions
from aiotf._graph.nodes import add_node, add_once
from aiotf._graph.operation import Operation, Output
from aiotf._graph.store import Store
from aiotf._stopping.names import STOP_PREFIX
from aiotf._values import protos
from aiotf._values.dtypes import DType

PREFIX = f"{STOP_PREFIX}queue/"


@dataclass(frozen=True)
class StopNodes:
    """The queues of a graph, and the run that sends tokens to them from outside."""

    # The number of a queue, which a stoppable run and the control run are both fed.
    slot: Output
    # A stoppable run's own queue, the token 1 that it sends on success, and the division that watches the queue.
    queue: Output
    one: Output
    watch: Operation
    # The control run sends `stops` zeros, and empties the queue if `clear` is 1. It must precede a
    # session's first stoppable run, since it also stores the queues where that run looks them up.
    stops: Output
    clear: Output
    control: tuple[Operation, ...]


def stop_nodes(store: Store, slots: int, remote: bool) -> StopNodes:
    nodes = add_once(store, (slots, remote), lambda: _add_queues(store, slots, remote))
    slot, queue, one, watch, stops, clear, *control = nodes
    return StopNodes(
        Output(slot, 0),
        Output(queue, 0),
        Output(one, 0),
        watch,
        Output(stops, 0),
        Output(clear, 0),
        tuple(control),
    )


def finisher(nodes: StopNodes, fetches: Sequence[Output], targets: Sequence[Operation]) -> Operation:
    """The target that sends a run's token for success once its fetches and targets are done."""
    store = nodes.watch._store
    key = (nodes.slot.name, *(fetch.name for fetch in fetches), *(target.name for target in targets))

    def build() -> list[Operation]:
        # A control edge from a function call fires before its outputs are computed, and the optimizer turns an
        # unused Identity into such an edge. It leaves an Assert alone, so one that always holds takes the outputs.
        awaited = [*fetches, *(out for target in targets if calls_functions(target) for out in target.outputs)]
        holds = _add(store, "NotEqual", nodes.slot, Output(_add(store, "Invert", nodes.slot), 0))
        takers = [_add(store, "Assert", Output(holds, 0), [output], device="") for output in awaited]
        # The optimizer inlines a fetched call with effects only if it has no consumer, or has a control edge too.
        after = dict.fromkeys([*targets, *takers, *(fetch.op for fetch in fetches if calls_functions(fetch.op))])
        # Unlike any other op, this one also runs after a branch that was not taken.
        done = _add(store, "ControlTrigger", after=after)
        return [_add(store, "QueueEnqueueV2", nodes.queue, [nodes.one], after=[done])]

    return add_once(store, key, build)[0]


def _add_queues(store: Store, slots: int, remote: bool) -> list[Operation]:
    def value(op_type: str, *inputs: Output | Sequence[Output], **attrs: Any) -> Output:
        return Output(_add(store, op_type, *inputs, **attrs), 0)

    def constant(number: int) -> Output:
        return value("Const", dtype=int32, value={"tensor": {"dtype": 3, "tensor_content": struct.pack("=i", number)}})

    int32, resource = {"type": int(DType.int32)}, {"type": int(DType.resource)}
    scalar: dict[str, Any] = {"shape": {}}
    tokens = {"list": {"type": [int(DType.int32)]}}
    zero, one = constant(0), constant(1)
    slot, stops, clear = (value("Placeholder", dtype=int32, shape=scalar) for _ in range(3))

    queues = [value("FIFOQueueV2", component_types=tokens, shapes={"list": {"shape": [{}]}}) for _ in range(slots)]
    packed = value("Pack", queues)
    if remote:
        # A worker shares variables among its sessions by name, so one session could stop another's run.
        queue = chosen = value("Gather", packed, slot)
    else:
        # A resource cannot be fed, and packing every queue would slow each run: a variable holds their handles.
        name = {"s": f"aiotf_internal_{slots}".encode()}
        table = value("VarHandleOp", dtype=resource, shape={"shape": {"dim": [{"size": slots}]}}, shared_name=name)
        queue = value("ResourceGather", table, slot, dtype=resource)
        stored = _add(store, "AssignVariableOp", table, packed)
        chosen = value("ResourceGather", table, slot, dtype=resource, after=[stored])
    # A failed Assert would be logged as an error. A division by zero is not.
    watch = _add(store, "FloorDiv", one, value("QueueDequeueV2", queue, component_types=tokens))
    send = _add(store, "QueueEnqueueManyV2", chosen, [value("Fill", value("Pack", [stops]), zero)])
    stale = value("Mul", clear, value("QueueSizeV2", chosen))
    drain = _add(store, "QueueDequeueManyV2", chosen, stale, component_types=tokens)
    return [slot.op, queue.op, one.op, watch, stops.op, clear.op, send, drain]


def _add(
    store: Store,
    op_type: str,
    *inputs: Output | Sequence[Output],
    after: Iterable[Operation] = (),
    device: str = "/device:CPU:0",
    **attrs: dict[str, Any],
) -> Operation:
    serialized = {key: protos.AttrValue(**fields).SerializeToString() for key, fields in attrs.items()}
    return add_node(store, op_type, store.names.unique(PREFIX + op_type), inputs, serialized, after, device)
