"""Does for a TF1 model what `tf.saved_model.load` does and TensorFlow's C loader leaves out."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.message import DecodeError

from aiotf._core.job import Job
from aiotf._graph.graph import Graph
from aiotf._graph.operation import Operation
from aiotf._loading.checkpoint_files import variables_beside
from aiotf._session.native_session import NativeSession
from aiotf._session.plan import RunPlan
from aiotf._util.checks import is_file
from aiotf._values import protos
from aiotf._values.dtypes import DType
from aiotf.errors import DataLossError, Error

INIT_SIGNATURE = "__saved_model_init_op"
MAIN_OP_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
# The name scope of the nodes that restore a model which has no saver. They are not the model's, and are never saved.
RESTORE_SCOPE = "aiotf_restore"

_logger = logging.getLogger("aiotf")


def initialize(job: Job, runtime: NativeSession, meta_graph: Any, folder: Path) -> list[str]:
    """Finish a SavedModel's load. Returns the names of the operations that gave variables and tables their values."""
    if meta_graph.HasField("saver_def"):
        done = [meta_graph.saver_def.restore_op_name]  # which the C loader has run
    elif is_file(folder / "variables" / "variables.index"):
        done = _restore_without_saver(job, runtime, meta_graph, folder / "variables" / "variables")
    else:
        done = []
    if main_op := _main_op(meta_graph):
        return [*done, *main_op]  # which the C loader has run too
    paths = {tensor: folder / "assets" / name for tensor, name in asset_files(runtime.graph, meta_graph).items()}
    return [*done, *_initialize_locals(job, runtime, meta_graph, paths)]


def restore_checkpoint(job: Job, runtime: NativeSession, meta_graph: Any, meta_file: Path) -> list[str]:
    """As `initialize`, for the graph of a TF1 checkpoint."""
    graph, saver = runtime.graph, meta_graph.saver_def
    done = []
    if saver.restore_op_name and saver.restore_op_name in graph:
        run_targets(job, runtime, [saver.restore_op_name], {saver.filename_tensor_name: variables_beside(meta_file)})
        done = [saver.restore_op_name]
    elif collected_variables(graph, meta_graph, "variables"):
        done = _restore_without_saver(job, runtime, meta_graph, variables_beside(meta_file))
    return [*done, *_initialize_locals(job, runtime, meta_graph, {})]


def _restore_without_saver(job: Job, runtime: NativeSession, meta_graph: Any, prefix: Path) -> list[str]:
    names = _add_restore_ops(runtime.graph, collected_variables(runtime.graph, meta_graph, "variables"), prefix)
    run_targets(job, runtime, names, {})
    return names


def _initialize_locals(job: Job, runtime: NativeSession, meta_graph: Any, assets: Mapping[str, Path]) -> list[str]:
    """A TF1 checkpoint holds neither tables nor local variables."""
    local = collected_variables(runtime.graph, meta_graph, "local_variables")
    tables = _collection(meta_graph, "table_initializer").node_list.value
    return _run_initializers(job, runtime, [*(variable.initializer_name for variable in local), *tables], assets)


def run_targets(job: Job, runtime: NativeSession, names: Iterable[str], paths: Mapping[str, Path]) -> None:
    """`paths` are fed to the tensors that they are keyed by."""
    graph = runtime.graph
    if targets := operations_named(graph, names):
        feeds = [np.array(os.fsencode(path), object) for path in paths.values()]
        RunPlan(runtime, [graph[name] for name in paths], [], targets).run(job, feeds)


def operations_named(graph: Graph, names: Iterable[str]) -> list[Operation]:
    """A tensor's name stands for its operation. A collection may name operations that were stripped since."""
    return [graph[name] for name in dict.fromkeys(name.partition(":")[0] for name in names) if name in graph]


def _run_initializers(job: Job, runtime: NativeSession, names: list[str], assets: Mapping[str, Path]) -> list[str]:
    """Returns those that succeeded. One that fails matters only to the signatures that need it."""
    try:
        run_targets(job, runtime, names, assets)
    except Error as error:
        if job.stopped:
            raise
        if len(names) == 1:
            _logger.warning("The initializer %r of the %s failed: %r", names[0], runtime.lifetime.label, str(error))
            return []
    else:
        return names
    return [name for name in names if _run_initializers(job, runtime, [name], assets)]


def _collection(meta_graph: Any, name: str) -> Any:
    return meta_graph.collection_def.get(name) or protos.CollectionDef()


def _main_op(meta_graph: Any) -> list[str]:
    if INIT_SIGNATURE in meta_graph.signature_def:
        return [info.name for info in meta_graph.signature_def[INIT_SIGNATURE].outputs.values()]
    collections = (list(_collection(meta_graph, name).node_list.value) for name in MAIN_OP_COLLECTIONS)
    return next(filter(None, collections), [])


def collected_variables(graph: Graph, meta_graph: Any, collection: str) -> list[Any]:
    """The VariableDefs in one of the meta graph's collections."""
    variables = [_parse(protos.VariableDef, item) for item in _collection(meta_graph, collection).bytes_list.value]
    return [variable for variable in variables if variable.variable_name in graph]


def _parse(message_class: Any, data: bytes) -> Any:
    try:
        return message_class.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise DataLossError("A collection of variables or assets in the meta graph cannot be read.") from None


def asset_files(graph: Graph, meta_graph: Any) -> dict[str, str]:
    """For each tensor that a load feeds with the path of an asset, that file's name in the folder `assets`."""
    packed = _collection(meta_graph, "saved_model_assets").any_list.value
    assets = meta_graph.asset_file_def or [_parse(protos.AssetFileDef, _parse(Packed, item).value) for item in packed]
    names = {asset.tensor_info.name: asset.filename for asset in assets}
    return {tensor: name for tensor, name in names.items() if ":" in tensor and tensor in graph}


def _add_restore_ops(graph: Graph, variables: list[Any], checkpoint: Path) -> list[str]:
    """What a TF1 Saver would add: each variable is stored under its operation's name, or as a slice of another."""
    if not variables:
        return []
    handles = [graph[variable.variable_name] for variable in variables]
    keys, slices = [], []
    for variable, handle in zip(variables, handles, strict=True):
        part = variable.save_slice_info_def
        keys.append(part.full_name or handle.op.name)
        extents = ":".join(f"{start},{size}" for start, size in zip(part.var_offset, part.var_shape, strict=False))
        slices.append(" ".join([*map(str, part.full_shape), extents]))
    dtypes = [handle.op.attrs["dtype"] for handle in handles]
    with graph.name_scope(RESTORE_SCOPE):
        read = graph.op("RestoreV2", os.fsencode(checkpoint), keys, slices, dtypes=dtypes, device="CPU:0")
        return [
            graph.op("AssignVariableOp", handle, value).name
            if handle.dtype is DType.resource
            else graph.op("Assign", handle, value).op.name
            for handle, value in zip(handles, read if len(handles) > 1 else [read], strict=True)
        ]
