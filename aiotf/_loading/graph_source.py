"""Opens a session on a graph that comes with no signature: a built one, a frozen one, or a TF1 checkpoint's."""

import os
import reprlib
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from aiotf._core.job import Job
from aiotf._graph.graph import Graph
from aiotf._graph.importing import read_graph_def
from aiotf._graph.lookup import fed_output
from aiotf._graph.operation import Operation, Output
from aiotf._loading.checkpoint_files import meta_file_for, read_meta_file, reading_variables
from aiotf._loading.diagnosis import check_ops_registered
from aiotf._loading.initialization import restore_checkpoint, run_targets
from aiotf._loading.model_files import advice_for_graph
from aiotf._loading.remote_models import download_graph
from aiotf._loading.saved_model import ModelSource, Opened, aborted_on_failure, as_list
from aiotf._loading.scratch import Scratch
from aiotf._loading.urls import Url
from aiotf._ops.attrs import Constant, encode_attr
from aiotf._ops.libraries import OpLibraries, load_op_libraries
from aiotf._session.native_session import NativeSession
from aiotf._session.plan import Feed
from aiotf._session.step import Step
from aiotf._util.checks import c_string
from aiotf._util.messages import listing, suggestion
from aiotf._values import protos
from aiotf.errors import ClosedError, Error, InvalidArgumentError, NotFoundError
from aiotf.executor import Pool

_IN_MEMORY = Path("<graph>")  # the path of a graph that no file holds
_COLLECTIONS_KEPT = {"variables", "trainable_variables", "local_variables", "table_initializer"}


class GraphSource(ModelSource):
    """It makes up the meta graph of a SavedModel with one signature, so that the rest of a load is the same."""

    def __init__(
        self,
        graph: Any,
        inputs: Any,
        outputs: Any,
        defaults: Any,
        init: Any,
        config: Any,
        target: str,
        op_libraries: OpLibraries,
    ) -> None:
        is_file = isinstance(graph, (str, os.PathLike))
        super().__init__(graph if is_file else os.sep, None, config, target, op_libraries)
        if not is_file:
            self.path = _IN_MEMORY
        self._given: Callable[[], Any] = lambda: graph
        self._inputs, self._outputs = _names(graph, "inputs", inputs), _names(graph, "outputs", outputs)
        if not self._outputs:
            raise InvalidArgumentError("outputs must name at least one tensor, as in {'y': 'y:0'}.")
        if not isinstance(defaults, Mapping | None) or not all(isinstance(key, str) for key in defaults or ()):
            raise InvalidArgumentError(
                f"defaults must map names to values, as in {{'keep_prob': 1.0}}, not be {reprlib.repr(defaults)}."
            )
        self._defaults = dict(defaults or {})
        targets = [init] if isinstance(init, (Operation, Output)) else as_list("init", init)
        self._init = [_name(graph, "An item of init", target) for target in targets]

    def _open(self, job: Job, pool: Pool, kind: str, scratch: Scratch) -> Opened:
        load_op_libraries(self.op_libraries)
        path = self.path
        if isinstance(path, Url):
            folder = scratch.new_folder()
            scratch.stands_for(folder, path.parent)
            path = download_graph(job, path, folder)
        meta_file = None if path == _IN_MEMORY else meta_file_for(path)
        if meta_file is None:
            graph, meta_graph = self._read_graph(path), protos.MetaGraphDef()
        else:
            graph, meta_graph = _read_checkpoint_graph(meta_file, keep_devices=bool(self.target))
        for name in self._init:
            graph[name]  # raises if there is none
        meta_graph.signature_def["serving_default"].CopyFrom(self._signature(graph))
        runtime = NativeSession(graph, pool, self.config, self.target, f"{kind} at {self.path}")
        with aborted_on_failure(runtime):
            runtime.open()
            if not self.target:
                _place(runtime)
            with reading_variables(path):
                restored = [] if meta_file is None else restore_checkpoint(job, runtime, meta_graph, meta_file)
            for name in self._init:
                try:
                    run_targets(job, runtime, [name], {})
                except Error as error:
                    raise type(error)(f"The target {name!r} of init failed. {error}") from None
        return Opened(runtime, self.path, None, meta_graph, [*restored, *self._init])

    def _signature(self, graph: Graph) -> Any:
        """Its SignatureDef, with the types and shapes that other programs need once the model is saved."""
        inputs = dict(self._inputs)
        for key in self._defaults.keys() - inputs.keys():
            if key not in graph:
                raise InvalidArgumentError(
                    f"defaults names {key!r}, which is neither an input nor in the graph.{suggestion(key, inputs)} "
                    f"The inputs are {listing(inputs)}."
                )
            inputs[key] = key
        signature = protos.SignatureDef(method_name="tensorflow/serving/predict")
        for infos, names in (signature.inputs, inputs), (signature.outputs, self._outputs):
            for key, name in names.items():
                tensor = fed_output(graph._store, name)
                infos[key].name, infos[key].dtype = tensor.name, tensor.dtype
                infos[key].tensor_shape.CopyFrom(encode_attr("shape", tensor.shape, name).shape)
        for key, value in self._defaults.items():
            feed = Feed(fed_output(graph._store, inputs[key]), True, f"The default of {key!r}")
            attr = encode_attr("tensor", Constant(feed.convert(value), feed.dtype), feed.label)
            signature.defaults[key].CopyFrom(protos.AttrValue.FromString(attr.SerializeToString()).tensor)
        return signature

    def _read_graph(self, path: Path) -> Graph:
        given = self._given() if path == _IN_MEMORY else path
        if given is None and isinstance(self._given, weakref.ref):
            raise ClosedError("The model is closed.")
        if path != _IN_MEMORY and (advice := advice_for_graph(path)):
            raise InvalidArgumentError(advice)
        graph = given if isinstance(given, Graph) else _import(given, path)
        # The serving session keeps the graph for a reload to use. A closed model must not.
        self._given = weakref.ref(graph)
        return graph


def _import(graph_def: Any, path: Path) -> Graph:
    try:
        return Graph.from_graph_def(graph_def)
    except NotFoundError:
        check_ops_registered(read_graph_def(graph_def)[0], path)
        raise


def _read_checkpoint_graph(meta_file: Path, keep_devices: bool) -> tuple[Graph, Any]:
    """Its graph, and of its meta graph just what says how to restore and initialize that."""
    stored = read_meta_file(meta_file)
    graph_def = protos.GraphDef.FromString(stored.graph_def)
    if not keep_devices:  # they are those of the machines that trained it
        for index, node in enumerate(map(protos.NodeDef.FromString, list(graph_def.node))):
            node.ClearField("device")
            graph_def.node[index] = node.SerializeToString()
    meta_graph = protos.MetaGraphDef(saver_def=stored.saver_def if stored.HasField("saver_def") else None)
    for name in _COLLECTIONS_KEPT & stored.collection_def.keys():
        meta_graph.collection_def[name].CopyFrom(stored.collection_def[name])
    return _import(graph_def, meta_file), meta_graph


def _place(runtime: NativeSession) -> None:
    """A session places every node of its graph at its first run. One with no kernel fails that run, and all others."""
    try:
        Step([], [], []).run(runtime.pointer, [], None)
    except Error as error:  # a run of nothing is itself an error, which comes after the placing
        if "OpKernel" in str(error) or "assign a device" in str(error):
            raise


def _names(graph: Any, role: str, tensors: Any) -> dict[str, str]:
    if not isinstance(tensors, Mapping) or not all(isinstance(key, str) and key.isprintable() for key in tensors):
        raise InvalidArgumentError(
            f"{role} must map names to tensors, as in {{'x': 'x:0'}}, not be {reprlib.repr(tensors)}."
        )
    return {key: _name(graph, f"{role}[{key!r}]", tensor) for key, tensor in tensors.items()}


def _name(graph: Any, role: str, reference: Any) -> str:
    if isinstance(graph, Graph) and not isinstance(reference, str):
        return graph._element(reference, role).name
    return c_string(role, reference).decode(errors="replace")
