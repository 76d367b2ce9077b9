"""Opens a session on a graph that comes with no signature, such as a frozen one."""

import os
import reprlib
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from aiotf._core.job import Job
from aiotf._graph.graph import Graph
from aiotf._graph.importing import read_graph_def
from aiotf._graph.operation import Operation, Output
from aiotf._loading.diagnosis import check_ops_registered
from aiotf._loading.initialization import run_targets
from aiotf._loading.model_files import refuse_url
from aiotf._loading.saved_model import Opened, Source, aborted_on_failure, as_list
from aiotf._ops.libraries import OpLibraries, load_op_libraries
from aiotf._session.native_session import NativeSession
from aiotf._session.step import Step
from aiotf._util.checks import c_string
from aiotf._values import protos
from aiotf.errors import ClosedError, Error, InvalidArgumentError, NotFoundError
from aiotf.executor import Pool

_IN_MEMORY = Path("<graph>")  # the path of a graph that no file holds


class GraphSource(Source):
    """It makes up the meta graph of a SavedModel with one signature, so that the rest of a load is the same."""

    def __init__(
        self, graph: Any, inputs: Any, outputs: Any, init: Any, config: Any, target: str, op_libraries: OpLibraries
    ) -> None:
        is_file = isinstance(graph, (str, os.PathLike))
        super().__init__(graph if is_file else os.sep, None, config, target, op_libraries)
        if not is_file:
            self.path = _IN_MEMORY
        self._given: Callable[[], Any] = lambda: graph
        self._inputs, self._outputs = _names(graph, "inputs", inputs), _names(graph, "outputs", outputs)
        if not self._outputs:
            raise InvalidArgumentError("outputs must name at least one tensor, as in {'y': 'y:0'}.")
        targets = [init] if isinstance(init, (Operation, Output)) else as_list("init", init)
        self._init = [_name(graph, "An item of init", target) for target in targets]

    def _open(self, job: Job, pool: Pool, kind: str) -> Opened:
        load_op_libraries(self.op_libraries)
        graph = self._read_graph()
        for name in *self._inputs.values(), *self._outputs.values(), *self._init:
            graph[name]  # raises if there is none
        meta_graph = protos.MetaGraphDef()
        signature = meta_graph.signature_def["serving_default"]
        signature.method_name = "tensorflow/serving/predict"
        for infos, names in (signature.inputs, self._inputs), (signature.outputs, self._outputs):
            for key, name in names.items():
                infos[key].name = name
        runtime = NativeSession(graph, pool, self.config, self.target, f"{kind} at {self.path}")
        with aborted_on_failure(runtime):
            runtime.open()
            if not self.target:
                _place(runtime)
            for name in self._init:
                try:
                    run_targets(job, runtime, [name], {})
                except Error as error:
                    raise type(error)(f"The target {name!r} of init failed. {error}") from None
        return Opened(runtime, self.path, meta_graph, self._init)

    def _read_graph(self) -> Graph:
        refuse_url(self.path)
        given = self._given() if self.path == _IN_MEMORY else self.path
        if given is None and isinstance(self._given, weakref.ref):
            raise ClosedError("The model is closed.")
        try:
            graph = given if isinstance(given, Graph) else Graph.from_graph_def(given)
        except NotFoundError:
            check_ops_registered(read_graph_def(given)[0], self.path)
            raise
        # The serving session keeps the graph for a reload to use. A closed model must not.
        self._given = weakref.ref(graph)
        return graph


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
