"""Reads a model's nodes for the optimizing passes, and adds their result to the same graph, under hidden names.

In the same graph and session, an optimized signature shares the model's tables and its variables that are not frozen.
"""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from aiotf._core.job import Job
from aiotf._graph.analysis import ancestors, read_program
from aiotf._graph.hidden_nodes import add_nodes, operation_named
from aiotf._graph.nodes import add_node
from aiotf._graph.operation import Operation, Output
from aiotf._ops.hidden import HIDDEN_PREFIX
from aiotf._ops.placement import require_kernel
from aiotf._ops.registry import op_def
from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.products import LARGEST_OFFSET, largest_magnitude
from aiotf._program.program import Program, new_node
from aiotf._program.references import Reference
from aiotf._session.native_session import NativeSession
from aiotf._session.plan import RunPlan
from aiotf._values import protos
from aiotf._values.dtypes import Array, DType, Shape

# A larger constant goes into a variable: a session holds one copy of that, and seven of a Const. Smaller ones stay
# constants, so that TensorFlow can go on simplifying with them.
_LARGEST_CONSTANT_BYTES = 8192
_scope_numbers = itertools.count()


def read_with_shapes(roots: list[Operation]) -> tuple[Program, dict[str, Shape]]:
    """What the roots need, and the static shape of each of its tensors."""
    outputs = (output for operation in ancestors(roots) for output in operation.outputs)
    return read_program(roots, weights=True), {str(Reference(x.op.name, x.index)): x.shape for x in outputs}


def read_variables(job: Job, runtime: NativeSession, names: Sequence[str]) -> list[Array]:
    """The values of the float32 variables whose nodes have these names."""
    store, dtype = runtime.graph._store, protos.AttrValue(type=DType.float32).SerializeToString()

    def read(variable: Operation) -> Output:
        if variable.type != "VarHandleOp":
            return variable.outputs[0]
        # A SavedModel has a read of each variable already, and a new node would make the session rebuild its graph.
        for user in variable.outputs[0].consumers:
            if user.type == "ReadVariableOp" and not user.control_inputs:
                return user.outputs[0]
        with store.lock:
            name = store.names.unique(f"{HIDDEN_PREFIX}read/{variable.name}")
            return add_node(store, "ReadVariableOp", name, variable.outputs, {"dtype": dtype}).outputs[0]

    return RunPlan(runtime, [], [read(runtime.graph[name]) for name in names], []).run(job, [])


class Installed:
    """A draft's nodes in a session's graph, and its large constants in that session's variables.

    A variable is named by the digest of its value, so drafts share the weights that they have in common. `stored` has
    the names of those that the session holds already. The draft is used up.
    """

    def __init__(self, job: Job, runtime: NativeSession, draft: Draft, stored: set[str]) -> None:
        self._runtime, self._stored = runtime, stored
        self._prefix = f"{HIDDEN_PREFIX}optimized_{next(_scope_numbers)}/"
        self.shared_bytes = 0  # of the weights that the session held already
        self._new_weights: dict[str, tuple[Array, Value, Node, Node]] = {}
        for node in draft.own_nodes():
            if node.op == "Const" and "value" not in node.attrs:
                self._store_constant(draft, node.output)
        extras = [node for _, _, *nodes in self._new_weights.values() for node in nodes]
        self._add([node for node in draft.nodes(extras) if not node.is_shared and node is not draft.caller], draft)
        self.plan = RunPlan(
            runtime,
            list(map(self._output, draft.feeds)),
            list(map(self._output, draft.fetches)),
            list(map(self._operation, draft.caller.waits)),
        )
        self._destroyers = {name: self._operation(weight[3]) for name, weight in self._new_weights.items()}
        # This adds the copies that make a run stoppable. A session rebuilds its whole graph at the first run after any
        # addition, so they come before the run that stores the weights.
        self.plan._prepare()
        if self._new_weights:
            arrays, feeds, assignments, _ = zip(*self._new_weights.values(), strict=True)
            plan = RunPlan(runtime, list(map(self._output, feeds)), [], list(map(self._operation, assignments)))
            plan.run(job, arrays)
        stored.update(self._new_weights)
        self._new_weights.clear()
        draft.clear()

    def discard(self, job: Job) -> None:
        """Free the weights that this draft was the first to store. No later draft may have been installed."""
        self._stored.difference_update(self._destroyers)
        RunPlan(self._runtime, [], [], list(self._destroyers.values())).run(job, [])

    def _store_constant(self, draft: Draft, constant: Value) -> None:
        array, dtype, draft.focus = np.asarray(constant.array, order="C"), constant.dtype, constant.producer
        if dtype not in (DType.float32, DType.bfloat16) or _stays_constant(array):
            shape = {"dim": [{"size": size} for size in array.shape]}
            tensor = protos.TensorProto(dtype=dtype, tensor_shape=shape, tensor_content=array.tobytes())
            constant.producer.attrs["value"] = protos.AttrValue(tensor=tensor)
            return
        name = f"aiotf_weights/{hashlib.sha256(array.data).hexdigest()}/{'x'.join(map(str, array.shape))}"
        handle = draft.add("VarHandleOp", dtype=dtype, shape=array.shape, shared_name=name)
        if name in self._stored:
            self.shared_bytes += array.nbytes
        elif name not in self._new_weights:
            fed = feed = draft.add("Placeholder", dtype=array.dtype)
            if dtype == DType.bfloat16:  # which `array` has as the bits of uint16
                fed = draft.add("Bitcast", feed, type=dtype)
            assign, destroy = (
                draft.add_node("AssignVariableOp", handle, fed),
                draft.add_node("DestroyResourceOp", handle),
            )
            self._new_weights[name] = array, feed, assign, destroy
        draft.replace(constant, draft.add("ReadVariableOp", handle, dtype=dtype))
        constant.array = None

    def _add(self, nodes: list[Node], draft: Draft) -> None:
        """Add all of the nodes or none."""
        store, messages = self._runtime.graph._store, dict[str, Any]()
        for node in nodes:
            # A node that has no kernel would fail every later run of the session.
            if "_kernel" in node.attrs or ("T" in node.attrs and node.attrs["T"].type == DType.bfloat16):
                require_kernel(op_def(node.op), {"T": node.attrs["T"].SerializeToString()}, "")
            inputs = [*map(str, node.inputs), *(f"^{earlier.name}" for earlier in node.waits)]
            messages[node.name] = new_node(node.name, node.op, inputs, node.device)
            for key, value in node.attrs.items():
                messages[node.name].attr[key].CopyFrom(value)
        known = store.definitions()
        add_nodes(store, messages, {name: f for name, f in draft.functions.items() if name not in known}, self._prefix)

    def _operation(self, node: Node) -> Operation:
        return operation_named(self._runtime.graph._store, node.name if node.is_shared else self._prefix + node.name)

    def _output(self, value: Value) -> Output:
        return Output(self._operation(value.producer), value.port)


def _stays_constant(array: Array) -> bool:
    """TensorFlow would fold a scale into a constant filter, or add up two constant offsets, where no pass did."""
    is_large_offset = array.dtype == np.float32 and array.ndim == 1 and largest_magnitude(array) > LARGEST_OFFSET
    return bool(array.nbytes <= _LARGEST_CONSTANT_BYTES and array.ndim < 4 and not is_large_offset)
