"""The nodes that save and restore variables and tables, and running them in a live session."""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aiotf._core.job import Job
from aiotf._graph.hidden_nodes import add_nodes, operation_named
from aiotf._graph.operation import Operation
from aiotf._ops.hidden import HIDDEN_PREFIX
from aiotf._program.program import copy_of, new_node
from aiotf._saving.state import StateNode
from aiotf._session.native_session import NativeSession
from aiotf._session.plan import RunPlan
from aiotf._values.dtypes import DType
from aiotf.errors import FailedPreconditionError, UnimplementedError

# The names of a saver's nodes within its scope. Saving and restoring both take the checkpoint's prefix as PREFIX.
PREFIX, SAVE, RESTORE = "prefix", "save_all", "restore_all"


class _Nodes(dict[str, Any]):
    def __init__(self, scope: str) -> None:
        self._scope = scope

    def add(self, name: str, op: str, *inputs: str, **attrs: Any) -> str:
        name = f"{self._scope}/{name}"
        self[name] = new_node(name, op, inputs, **attrs)
        return name

    def strings(self, name: str, texts: Sequence[str], scalar: bool = False) -> str:
        shape = {"dim": [] if scalar else [{"size": len(texts)}]}
        value = {"dtype": DType.string, "tensor_shape": shape, "string_val": [text.encode() for text in texts]}
        return self.add(name, "Const", dtype={"type": DType.string}, value={"tensor": value})

    def handle(self, index: int, state: StateNode) -> str:
        """A variable that only a function names gets a node out here too, which finds it by its shared name."""
        if not state.in_function:
            return str(state.node.name)
        node = copy_of(state.node)
        del node.input[:]
        node.name = f"{self._scope}/handle_{index}"
        self[node.name] = node
        return str(node.name)


def saver_nodes(states: Sequence[StateNode], scope: str) -> dict[str, Any]:
    """The NodeDefs of a saver, by name. Each variable's restore is `assign_N`, and a resource's value is `read_N`."""
    nodes, entries = _Nodes(scope), [entry for state in states for entry in state.entries]
    prefix = nodes.strings(PREFIX, ["model"], scalar=True)
    keys = nodes.strings("keys", [entry.key for entry in entries])
    slices = nodes.strings("slices", [entry.slice for entry in entries])
    dtypes = {"list": {"type": [entry.dtype for entry in entries]}}
    # One op reads every tensor. So if one is damaged, nothing has been assigned yet.
    stored = nodes.add("RestoreV2", "RestoreV2", prefix, keys, slices, dtypes=dtypes)
    values: list[str] = []
    writes = []
    for index, state in enumerate(states):
        handle, first = nodes.handle(index, state), f"{stored}:{len(values)}"
        types = [{"type": entry.dtype} for entry in state.entries]
        if state.node.op == "VarHandleOp":
            writes.append(nodes.add(f"assign_{index}", "AssignVariableOp", handle, first, dtype=types[0]))
            values.append(nodes.add(f"read_{index}", "ReadVariableOp", handle, dtype=types[0]))
        elif state.is_variable:
            writes.append(
                nodes.add(f"assign_{index}", "Assign", handle, first, T=types[0], validate_shape={"b": False})
            )
            values.append(handle)
        else:
            inputs = handle, first, f"{stored}:{len(values) + 1}"
            writes.append(
                nodes.add(f"assign_{index}", _table_op("Import", state), *inputs, Tin=types[0], Tout=types[1])
            )
            export = nodes.add(f"read_{index}", _table_op("Export", state), handle, Tkeys=types[0], Tvalues=types[1])
            values += [export, f"{export}:1"]
    save = nodes.add("SaveV2", "SaveV2", prefix, keys, slices, *values, dtypes=dtypes)
    nodes.add(SAVE, "Identity", prefix, f"^{save}", T={"type": DType.string})
    nodes.add(RESTORE, "NoOp", *(f"^{write}" for write in writes))
    return dict(nodes)


def run_saver(job: Job, runtime: NativeSession, states: Sequence[StateNode], target: str, prefix: Path) -> None:
    """Run SAVE or RESTORE of a hidden saver of `states`."""
    find = _install(runtime, "saver", states, saver_nodes)
    plan = RunPlan(runtime, find(PREFIX).outputs, [], [find(target)])
    plan.run(job, [np.array(os.fsencode(prefix), object)])


def with_values(job: Job, runtime: NativeSession, states: Sequence[StateNode]) -> list[StateNode]:
    """Those that have been initialized. A mutable table needs no initializer."""
    asked = [state for state in states if state.is_variable or state.is_fixed_table]
    if not asked:
        return list(states)
    find = _install(runtime, "initialized", asked, _check_nodes)
    checks = [find(f"check_{index}").outputs[0] for index in range(len(asked))]
    answers = RunPlan(runtime, [], checks, []).run(job, [])
    without = {state.storage for state, answer in zip(asked, answers, strict=True) if not answer}
    return [state for state in states if state.storage not in without]


def require_local_session(runtime: NativeSession) -> None:
    if runtime.is_remote:
        raise UnimplementedError(
            f"The {runtime.lifetime.label} is on a remote target, which cannot be saved or restored."
        )


def _check_nodes(states: Sequence[StateNode], scope: str) -> dict[str, Any]:
    nodes = _Nodes(scope)
    for index, state in enumerate(states):
        name, handle = f"check_{index}", nodes.handle(index, state)
        if state.node.op == "VarHandleOp":
            nodes.add(name, "VarIsInitializedOp", handle)
        elif state.is_variable:
            nodes.add(name, "IsVariableInitialized", handle, dtype=state.node.attr["dtype"])
        else:
            nodes.add(name, _table_op("Size", state), handle)  # which is 0 until the table is initialized
    return dict(nodes)


def _install(
    runtime: NativeSession,
    kind: str,
    states: Sequence[StateNode],
    build: Callable[[Sequence[StateNode], str], dict[str, Any]],
) -> Callable[[str], Operation]:
    """Add `build`'s nodes to the graph, unless it has them from an earlier call. Returns what finds one by its name."""
    store = runtime.graph._store
    digest = hashlib.sha256(repr([(state.node.name, state.storage, state.entries) for state in states]).encode())
    scope = f"{HIDDEN_PREFIX}{kind}_{digest.hexdigest()[:16]}"
    with store.lock:
        if scope not in store.hidden:
            if store.static_sessions:
                raise FailedPreconditionError(
                    "Saving and restoring add nodes to the graph, which would break each session of it whose config "
                    "sets optimize_for_static_graph or executor_type. Leave those settings out."
                )
            add_nodes(store, build(states, scope), {})
            store.hidden[scope] = []
    return lambda name: operation_named(store, f"{scope}/{name}")


def _table_op(verb: str, table: StateNode) -> str:
    """The ops without "V2" are for the tables of early TF1, whose handles are strings."""
    return f"LookupTable{verb}{'V2' if table.node.op.endswith('V2') else ''}"
