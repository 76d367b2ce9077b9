import gc

import numpy as np
import pytest

import aiotf
from aiotf import errors
from aiotf._core.reaper import wait_for_deferred
from tests.support import FOR_EVER, until

pytestmark = pytest.mark.anyio

NAMES = {"inputs": {"x": "x:0"}, "outputs": {"y": "y:0"}}


def times(factor):
    graph = aiotf.Graph()
    graph.op("Mul", graph.placeholder("float32", [None], name="x"), factor, name="y")
    return graph


@pytest.mark.parametrize("form", ["graph", "bytes", "path"])
async def test_a_graph_predicts_maps_batches_and_reloads(tmp_path, form):
    gc.collect()
    wait_for_deferred()
    graphs_before = aiotf.live_handles().get("graph")  # of fixtures that outlive their tests
    file = tmp_path / "frozen.pb"
    file.write_bytes(times(2.0).to_graph_def())
    given = {"graph": lambda: times(2.0), "bytes": file.read_bytes, "path": lambda: file}[form]
    async with await aiotf.Model.from_graph(given(), **NAMES, batching=aiotf.Batching(), warmup="auto") as model:
        assert model.signatures["serving_default"].inputs["x"].shape == (None,)
        async with model.map([[1], [2, 3]]) as results:
            assert [result["y"].tolist() async for result in results] == [[2], [4, 6]]
        file.write_bytes(times(3.0).to_graph_def())
        await model.reload()
        assert (await model.predict([1]))["y"] == (3 if form == "path" else 2)
        await model.reload(file)
        assert (await model.predict([1]))["y"] == 3
        assert model.path == file
    await until(lambda: aiotf.live_handles().get("graph") == graphs_before)


async def test_init_runs_in_order_and_again_at_a_reload():
    graph = aiotf.Graph()
    count = graph.variable(1)
    more = count.read(control_inputs=count.assign_add(10))
    model = await aiotf.Model.from_graph(graph, inputs={}, outputs={"n": more}, init=[graph.initializer(), more])
    async with model:
        assert [(await model.predict())["n"] for _ in range(2)] == [21, 31]
        await model.reload()
        assert (await model.predict())["n"] == 21


async def test_a_signature_may_initialize_what_it_reads():
    graph = aiotf.Graph()
    x, last = graph.placeholder("float32", []), graph.variable(0.0)
    y = last.read(control_inputs=last.assign(x))
    async with await aiotf.Model.from_graph(graph, inputs={"x": x}, outputs={"y": y}) as model:
        assert (await model.predict(3))["y"] == 3


async def test_a_run_is_stopped(one_worker):
    graph = aiotf.Graph()
    n = graph.placeholder("int64", [])
    total = graph.while_loop(lambda i: i < n, lambda i: i + 1, np.int64(0))
    async with await aiotf.Model.from_graph(graph, inputs={"n": n}, outputs={"n": total}, executor=one_worker) as model:
        with pytest.raises(errors.DeadlineExceededError):
            await model.predict(FOR_EVER, timeout=0.05)
        assert (await model.predict(3))["n"] == 3


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_mistakes_are_refused_at_load(awkward, anyio_backend):
    graph = times(2.0)
    graph.op("Add", graph["x:0"], graph.variable(1.0), name="shifted")
    count, handle = graph.variable(0, name="count"), graph.placeholder("resource", [], name="h")
    more = count.read(control_inputs=count.assign_add(1))
    for keywords, error, cause in [
        ({"outputs": {"y": more}}, errors.FailedPreconditionError, "'count/handle'.*init="),
        ({"inputs": {"x": "x:0", "h": handle}}, errors.FailedPreconditionError, "cannot be fed: 'h:0'"),
        ({"inputs": {}}, errors.FailedPreconditionError, "not among its inputs: 'x:0'"),
        ({"inputs": ["x:0"]}, errors.InvalidArgumentError, "inputs must map names"),
        ({"inputs": {"x": times(1.0)["x:0"]}}, errors.InvalidArgumentError, "another graph"),
        ({"inputs": {"a": "x:0", "b": "x"}}, errors.InvalidArgumentError, "fed more than once"),
        ({"outputs": {}}, errors.InvalidArgumentError, "at least one"),
        ({"outputs": {"y": "shifte:0"}}, errors.NotFoundError, "Did you mean 'shifted'"),
        ({"outputs": {"y": "shifted"}}, errors.FailedPreconditionError, "'Variable/handle'.*init="),
        ({"init": "nit"}, errors.NotFoundError, "no operation 'nit'"),
        ({"init": "y"}, errors.InvalidArgumentError, "'y' of init failed"),
    ]:
        with pytest.raises(error, match=cause):
            await aiotf.Model.from_graph(graph, **{**NAMES, **keywords})
    elsewhere = times(2.0)
    elsewhere.op("NoOp", device="CPU:7")
    with pytest.raises(errors.InvalidArgumentError, match="CPU:7"):
        await aiotf.Model.from_graph(elsewhere, **NAMES, config=aiotf.Config(soft_placement=False))
    unknown_op = times(2.0).to_graph_def().replace(b"Mul", b"Muz")
    for given, cause in [
        (awkward / "cudnn.pb", "uses CudnnRNNV3, which has no kernel"),
        (awkward / "plain", "is a SavedModel"),
        (unknown_op, "lacks: Muz.*op_libraries"),
        ("hdfs://cluster/frozen.pb", "is a URL"),
        (None, "must be serialized bytes"),
    ]:
        with pytest.raises(aiotf.Error, match=cause):
            await aiotf.Model.from_graph(given, **NAMES)
