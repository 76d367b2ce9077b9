"""What aiotf is measured against: TensorFlow's own Python behind a thread, and a bare TF_SessionRun."""

import asyncio
import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

import aiotf
from aiotf import native
from aiotf._session.step import ON_THIS_THREAD
from aiotf._values import tensors
from aiotf.native import Port
from benchmarks import harness, models

tf.get_logger().setLevel("ERROR")  # the v1 loader is deprecated, but it is the faster peer


def blocking_calls_by_name(path: str) -> dict[str, Callable[[Mapping[str, np.ndarray]], object]]:
    """The two ways to run a SavedModel of one output in TensorFlow's Python, each from named arrays to arrays."""
    loaded = tf.saved_model.load(path)
    signature = loaded.signatures["serving_default"]
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        definition = tf.compat.v1.saved_model.load(session, ["serve"], path).signature_def["serving_default"]
    feeds = {name: session.graph.get_tensor_by_name(feed.name) for name, feed in definition.inputs.items()}
    (fetch,) = (session.graph.get_tensor_by_name(output.name) for output in definition.outputs.values())

    def call_signature(inputs, keep_alive=loaded):
        return [output.numpy() for output in signature(**inputs).values()]

    def run_session(inputs):
        return session.run(fetch, {feeds[name]: rows for name, rows in inputs.items()})

    return {"signature": call_signature, "Session.run": run_session}


@functools.cache
def blocking_calls(path: str, input_name: str = "x") -> dict[str, Callable[[np.ndarray], object]]:
    """The same for a model of one input, each from an array."""
    calls = blocking_calls_by_name(path)
    return {label: lambda rows, call=call: call({input_name: rows}) for label, call in calls.items()}


def to_thread_contenders(name: str, callers: int) -> dict[str, Callable[[], harness.Sample]]:
    """Each call behind `asyncio.to_thread`, with the number of threads that suits it best."""
    rows = models.rows_for(name)
    contenders = {}
    for label, call in blocking_calls(str(models.path_of(name))).items():
        call(rows)
        measure = functools.partial(harness.awaited, functools.partial(asyncio.to_thread, call, rows), callers)
        threads = 1 if callers == 1 else max((1, 2, 3, 6), key=lambda count: measure(threads=count).rate)
        contenders[f"to_thread({label})"] = functools.partial(measure, threads=threads)
    return contenders


@contextlib.contextmanager
def bare_session_runs(model: aiotf.Model, rows: np.ndarray) -> Iterator[list[Callable[[], None]]]:
    """The floor: TF_SessionRun alone, on a tensor made beforehand, inline and on TensorFlow's pool."""
    signature, graph = model.signatures["serving_default"], model.session.graph
    feed = (Port * 1)(graph[signature.inputs["x"].name]._port)
    fetch = (Port * 1)(*(graph[output.name]._port for output in signature.outputs.values()))
    tensor = tensors.new_tensor(rows, aiotf.DType.float32, "x")
    inputs, outputs = (ctypes.c_void_p * 1)(tensor), (ctypes.c_void_p * 1)()
    session, status = model.session._runtime.pointer, native.thread_status()

    def run(options):
        native.without_gil.TF_SessionRun(session, options, feed, inputs, 1, fetch, outputs, 1, None, 0, None, status)
        native.with_gil.TF_DeleteTensor(outputs[0])

    yield [functools.partial(run, ON_THIS_THREAD), functools.partial(run, None)]
    native.check(status)
    tensors.delete_tensor(tensor)
