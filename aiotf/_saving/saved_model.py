"""`Model.save`: writes the live graph, without aiotf's hidden nodes, and the present state, as a SavedModel.

The files that the model came from are not read again, but for its assets. They may be gone or replaced by now.
"""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from aiotf._core.job import Job
from aiotf._graph.analysis import ancestors, calls_functions
from aiotf._graph.graph import Graph
from aiotf._graph.operation import Operation
from aiotf._loading.initialization import (
    INIT_SIGNATURE,
    MAIN_OP_COLLECTIONS,
    RESTORE_SCOPE,
    asset_files,
    collected_variables,
    operations_named,
    run_targets,
)
from aiotf._loading.model_files import GRAPH_FILE, SIDE_FILES
from aiotf._loading.saved_model import Opened
from aiotf._ops.attrs import encode_attr
from aiotf._program import kinds
from aiotf._program.program import FreshNames, copy_of, new_node
from aiotf._saving.folders import partial_folder, prepare_to_move
from aiotf._saving.saver import PREFIX, RESTORE, SAVE, require_local_session, run_saver, saver_nodes, with_values
from aiotf._saving.state import StateNode, find_state, is_state, written_by
from aiotf._values import protos
from aiotf._values.dtypes import REFERENCE_OFFSET, DType
from aiotf.errors import AlreadyExistsError, NotFoundError
from aiotf.native import with_gil

_CHECKPOINT_V2 = 2  # SaverDef.CheckpointFormatVersion


def save_model(job: Job, opened: Opened, folder: Path) -> None:
    runtime = opened.runtime
    require_local_session(runtime)
    _require_absent(folder)
    with partial_folder(folder) as partial:
        # A folder of its own, since a temporary one is readable only by its owner.
        model = partial / "model"
        (model / "variables").mkdir(parents=True)
        _copy_side_files(opened, model)
        writer = _Writer(opened)
        with runtime.write_gate.alone(job) as writes:
            writer.save_state(job, model / "variables" / "variables")
        saved_model = protos.SavedModel(saved_model_schema_version=1, meta_graphs=[writer.meta_graph()])
        (model / GRAPH_FILE).write_bytes(saved_model.SerializeToString())
        prepare_to_move(job, model)
        _require_absent(folder)  # a rename would replace an empty folder
        try:
            model.rename(folder)
        except OSError:
            _require_absent(folder)
            raise
    runtime.write_gate.mark_saved(writes)


def _require_absent(folder: Path) -> None:
    if os.path.lexists(folder):
        raise AlreadyExistsError(f"{folder} exists, and a model is never saved over anything. Give a new folder.")


def _copy_side_files(opened: Opened, model: Path) -> None:
    """With the permissions of new files, since the originals may be read-only."""
    if opened.files is None:
        return
    for name in asset_files(opened.runtime.graph, opened.meta_graph).values():
        if not (opened.files / "assets" / name).exists():
            raise NotFoundError(
                f"The model's asset {opened.files / 'assets' / name} is gone. Put it back, or keep just the variables "
                "with model.session.save(prefix)."
            )
    for part in (opened.files / name for name in SIDE_FILES):
        folders = os.walk(part, followlinks=True)
        for file in (
            [part] if part.is_file() else [Path(parent, name) for parent, _, names in folders for name in names]
        ):
            copy = model / file.relative_to(opened.files)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


class _Writer:
    """A TF2 model keeps its saver and its initializer, since its tree of Python objects refers to those.

    Any other gets a main op that leaves the restored state alone. It also gets a new saver, unless its own has all of
    that state, or has some of a kind that only it can save.
    """

    def __init__(self, opened: Opened) -> None:
        self._opened, self._graph = opened, opened.runtime.graph
        self._meta_graph = meta_graph = copy_of(opened.meta_graph)
        saver = meta_graph.saver_def
        has_saver = bool(saver.save_tensor_name) and saver.save_tensor_name in self._graph
        self._own_restore = ancestors(operations_named(self._graph, [saver.restore_op_name])) if has_saver else []
        self._is_tf2 = bool(meta_graph.object_graph_def and self._own_restore)
        self._assets = set(operations_named(self._graph, asset_files(self._graph, meta_graph)))
        self._states = [] if self._is_tf2 else find_state(self._graph)
        self._newly_saved: list[StateNode] = []
        self._keeps_saver = self._is_tf2

    def save_state(self, job: Job, prefix: Path) -> None:
        runtime, saver = self._opened.runtime, self._meta_graph.saver_def
        if not self._is_tf2:
            ready = with_values(job, runtime, self._states)
            has_all = written_by(self._own_restore) >= {state.storage for state in ready}
            is_current = self._own_restore and saver.version == _CHECKPOINT_V2
            self._keeps_saver = bool(is_current and (has_all or any(map(_is_other_state, self._own_restore))))
            self._newly_saved = [] if self._keeps_saver else ready
        if self._keeps_saver:
            run_targets(job, runtime, [saver.save_tensor_name], {saver.filename_tensor_name: prefix})
        elif self._newly_saved:
            run_saver(job, runtime, self._newly_saved, SAVE, prefix)

    def meta_graph(self) -> Any:
        """After `save_state`."""
        graph_def = protos.GraphDef.FromString(self._graph.to_graph_def())
        nodes = {node.name: node for node in _with_shapes(self._graph, graph_def.node)}
        if not self._is_tf2:
            self._meta_graph.ClearField("object_graph_def")
            fresh = FreshNames(name.partition("/")[0] for name in nodes)
            if not self._keeps_saver:
                self._add_saver(nodes, fresh("save"))
            self._add_main_op(nodes, fresh("main_op"))
            self._read_references(nodes, fresh)
        if self._opened.files is None:
            self._meta_graph.meta_info_def.tags.append("serve")
        graph_def.node[:] = [node.SerializeToString() for node in nodes.values()]
        self._meta_graph.graph_def = graph_def.SerializeToString()
        return self._meta_graph

    def _add_saver(self, nodes: dict[str, Any], scope: str) -> None:
        meta_graph = self._meta_graph
        meta_graph.ClearField("saver_def")
        if not self._newly_saved:
            return
        nodes.update(saver_nodes(self._newly_saved, scope))
        names = f"{scope}/{PREFIX}:0", f"{scope}/{SAVE}:0", f"{scope}/{RESTORE}"
        saver = meta_graph.saver_def
        saver.filename_tensor_name, saver.save_tensor_name, saver.restore_op_name = names
        saver.version = _CHECKPOINT_V2
        # tf.saved_model.load makes a tf.Variable of each resource variable in a collection. It would keep any other
        # variable or table under its shared name, in one store for the whole process, or lose one that has no name.
        listed = [collected_variables(self._graph, meta_graph, name) for name in ("variables", "local_variables")]
        known = {variable.variable_name for variables in listed for variable in variables}
        for index, state in enumerate(self._newly_saved):
            if state.in_function or f"{state.node.name}:0" in known:
                continue
            if state.node.op == "VarHandleOp":
                parts = {"initializer_name": f"{scope}/assign_{index}", "snapshot_name": f"{scope}/read_{index}:0"}
                variable = protos.VariableDef(variable_name=f"{state.node.name}:0", is_resource=True, **parts)
                meta_graph.collection_def["variables"].bytes_list.value.append(variable.SerializeToString())
            elif not nodes[state.node.name].attr["shared_name"].s:
                suffix = "" if state.is_variable else f"_{uuid.uuid4()}"
                nodes[state.node.name].attr["shared_name"].s = f"{state.node.name}{suffix}".encode()

    def _add_main_op(self, nodes: dict[str, Any], name: str) -> None:
        """A load runs it after the restore. It does what the model's initializers did, but for undoing the restore."""
        meta_graph = self._meta_graph
        restored = written_by(self._own_restore) if self._keeps_saver else {s.storage for s in self._newly_saved}
        mutable_tables = {state.storage for state in self._states if state.node.op in kinds.MUTABLE_TABLES}
        steps = []
        for step in _steps(operations_named(self._graph, self._opened.initializers)):
            needed = ancestors([step])
            overwritten = written_by(needed) & restored
            # The path of an asset differs at each load, so what is made from one must be made again.
            follows_asset = not self._assets.isdisjoint(needed) and overwritten.isdisjoint(mutable_tables)
            if step.name in nodes and step not in self._own_restore and (follows_asset or not overwritten):
                steps.append(f"^{step.name}")
        for collection in MAIN_OP_COLLECTIONS:
            meta_graph.collection_def.pop(collection, None)
        meta_graph.signature_def.pop(INIT_SIGNATURE, None)
        nodes[name] = new_node(name, "NoOp", steps)
        meta_graph.collection_def[MAIN_OP_COLLECTIONS[0]].node_list.value.append(name)

    def _read_references(self, nodes: dict[str, Any], fresh: FreshNames) -> None:
        """tf.saved_model.load refuses a signature that returns a TF1 variable itself, as `assign_add` does."""
        for signature in self._meta_graph.signature_def.values():
            for info in signature.outputs.values():
                tensor = self._graph[info.name] if ":" in info.name and info.name in self._graph else None
                if tensor is not None and with_gil.TF_OperationOutputType(tensor._port) > REFERENCE_OFFSET:
                    name = fresh("output")
                    nodes[name] = new_node(name, "Identity", [info.name], T={"type": tensor.dtype})
                    info.name, info.dtype = f"{name}:0", tensor.dtype


def _steps(initializers: Iterable[Operation]) -> list[Operation]:
    """With each group of operations replaced by its members."""
    groups = [_steps(each.control_inputs) if each.type == "NoOp" else [each] for each in initializers]
    return list(dict.fromkeys(step for group in groups for step in group))


def _is_other_state(operation: Operation) -> bool:
    """Such as an iterator or a forest of trees, or whatever a function may restore."""
    is_resource = not operation.inputs and any(output.dtype is DType.resource for output in operation.outputs)
    return calls_functions(operation) or (is_resource and not is_state(operation.type))


def _with_shapes(graph: Graph, serialized_nodes: Iterable[bytes]) -> Iterator[Any]:
    """An import takes `_output_shapes` off each node. Without them, the results of a call would have no shape."""
    for node in map(protos.NodeDef.FromString, serialized_nodes):
        if not node.name.startswith(f"{RESTORE_SCOPE}/"):
            shapes = [output.shape for output in graph[node.name].outputs]
            if any(shape is not None for shape in shapes):
                node.attr["_output_shapes"].CopyFrom(encode_attr("list(shape)", shapes, node.name))
            yield node
