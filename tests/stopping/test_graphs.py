"""The copies that make a run stoppable share the state, the weights and the names of their originals."""

import numpy as np
import pytest

import aiotf
from aiotf import errors
from aiotf._session.plan import RunPlan
from aiotf._session.trace import RunMetadata
from aiotf._stopping import copies, means, sites
from aiotf._values import protos
from aiotf.native import call_for_bytes, without_gil
from tests.support import FOR_EVER, calls, run_python, until_in_tensorflow

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

AS_IT_IS = protos.ConfigProto(experimental={"optimize_for_static_graph": True})
X = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32) / 3


def chain(x, weights, length=5):
    for _ in range(length):
        x = x.graph.op("Tanh", x @ weights)
    return x


def has_checks(graph):
    return graph._store.names.is_taken("aiotf_internal/stop_flag")


def size_with_copies(graph):
    return len(call_for_bytes(without_gil.TF_GraphToGraphDef, graph._store.pointer))


async def both_ways(build, use):
    """What `use(session, *build(graph))` gives with checks and without."""
    results = []
    for config in None, AS_IT_IS:
        graph = aiotf.Graph()
        built = build(graph)
        async with aiotf.Session(graph, config=config) as session:
            results.append(await use(session, *built))
        assert has_checks(graph) == (config is None)
    return results


async def test_a_random_op_behind_a_check_has_one_state_for_all_runs():
    def build(graph):
        x = graph.placeholder("float32", [None, 8])
        deep = chain(x, graph.constant(X))
        noise = graph.op("RandomUniform", graph.op("Shape", deep), dtype="float32", seed=1, seed2=2)
        return x, deep, noise, chain(noise, graph.constant(X))

    async def use(session, x, deep, noise, further):
        runs = [(noise, {x: X}), ([noise, further], {x: X}), (noise, {deep: X}), (noise, {x: X}), (further, {x: X})]
        return [await session.run(*run) for run in runs]

    np.testing.assert_equal(*await both_ways(build, use))


async def test_writes_happen_once_and_reach_later_runs():
    def build(graph):
        x, weights = graph.placeholder("float32", [None, 8]), graph.variable(X)
        return x, weights, chain(x, weights), weights.assign_add(chain(x, weights)), graph.initializer()

    async def use(session, x, weights, y, train, initializer):
        await session.run(initializer)
        before = await session.run(y, {x: X})
        await session.run([train, train], {x: X}, targets=train)
        return before, await session.run(y, {x: X}), await session.run(weights)

    checked, plain = await both_ways(build, use)
    np.testing.assert_equal(checked, plain)
    np.testing.assert_array_equal(checked[2], X + checked[0])


async def test_a_sum_of_copied_and_shared_terms_rounds_as_before():
    def build(graph):
        x = graph.placeholder("float32", [8, 8], name="middle")
        terms = [
            graph.op("Exp", chain(x, x, length), name=name) for name, length in zip("zaby", (3, 1, 4, 0), strict=True)
        ]
        # Fetched, the terms keep their buffers. AddN would start with whichever it could overwrite.
        return x, [graph.op("AddN", terms), *terms]

    np.testing.assert_equal(*await both_ways(build, lambda session, x, sums: session.run(sums, {x: X})))


async def test_a_feed_or_fetch_may_be_any_copied_tensor():
    def build(graph):
        x = graph.placeholder("float32", [None, 8])
        middle = chain(x, graph.constant(X))
        return x, middle, chain(middle, graph.constant(X))

    async def use(session, x, middle, end):
        with pytest.raises(errors.InvalidArgumentError) as unfed:
            await session.run(end)
        return await session.run(end, {middle: X}), await session.run([middle, end], {x: X}), str(unfed.value)

    np.testing.assert_equal(*await both_ways(build, use))


async def test_a_trace_shows_the_users_nodes():
    def build(graph):
        x = graph.placeholder("float32", [None, 8])
        return x, chain(x, graph.constant(X))

    async def use(session, x, y):
        (device,) = RunMetadata.FromString((await session.run_with_metadata(y, {x: X}))[1]).step_stats.dev_stats
        return sorted(node.node_name for node in device.node_stats if not node.node_name.startswith("_"))

    checked, plain = await both_ways(build, use)
    assert checked == plain != []


@pytest.mark.parametrize("dtype", [dtype.name for dtype in sorted(sites._NUMBERS)])
async def test_a_check_has_a_kernel_for_every_type_that_it_takes(dtype):
    """A node with no kernel would fail every run of its session."""

    def build(graph):
        x = graph.placeholder("float32", [None, 8])
        typed = graph.op("Cast", graph.op("Abs", chain(x, graph.constant(X))) * 9.0, DstT=dtype)
        if dtype == "uint8":
            return x, graph.op("ResizeBilinear", graph.op("Reshape", typed, [1, -1, 8, 1]), [3, 3])
        return x, graph.op("Cast", typed @ typed, DstT="float64")

    np.testing.assert_equal(*await both_ways(build, lambda session, x, y: session.run(y, {x: X})))


async def test_weights_are_not_copied(monkeypatch):
    monkeypatch.setattr(copies, "LARGEST_COPY_BYTES", 1 << 19)
    graph = aiotf.Graph()
    x, weights = graph.placeholder("float32", [None, 512]), graph.constant(np.eye(512, dtype=np.float32))
    holds_them = graph.op(graph.to_function("holds_them", x, chain(x, weights)), x)
    before = size_with_copies(graph)
    async with aiotf.Session(graph) as session:
        await session.run(chain(holds_them, weights), {x: np.ones((1, 512))})
    assert has_checks(graph)
    assert size_with_copies(graph) - before < 1 << 14


async def test_a_small_model_gets_no_checks():
    graph = aiotf.Graph()
    x = graph.placeholder("float32", [None, 8])
    async with aiotf.Session(graph) as session:
        await session.run(chain(x, graph.constant(X), 2), {x: X})
    assert not has_checks(graph)


async def test_a_queue_that_a_copy_would_replace_keeps_its_items_and_its_loop_stops():
    graph = aiotf.Graph()
    n = graph.placeholder("int64", [])
    count = graph.while_loop(lambda i: i < n, lambda i: i + 1, graph.constant(0, "int64"))
    queue = graph.op("FIFOQueueV2", component_types=["int64"], control_inputs=count)
    async with aiotf.Executor(workers=1) as executor, aiotf.Session(graph, executor=executor) as session:
        await session.run(graph.op("QueueEnqueueV2", queue, [count]), {n: 3})
        size = graph.op("QueueSizeV2", queue)
        with pytest.raises(errors.DeadlineExceededError):
            await session.run(size, {n: FOR_EVER}, timeout=0.1)
        assert await session.run(size, {n: 1}, timeout=60) == 1
    assert not has_checks(graph)


async def test_a_session_that_takes_no_new_nodes_can_share_its_graph():
    graph = aiotf.Graph()
    x = graph.placeholder("float32", [None, 8])
    y = chain(x, graph.constant(X))
    async with aiotf.Session(graph, config=AS_IT_IS) as static, aiotf.Session(graph) as other:
        answers = [await session.run(y, {x: X}) for session in (static, other, static)]
    np.testing.assert_array_equal(answers, [answers[0]] * 3)
    async with aiotf.Session(graph) as later:
        await later.run(y, {x: X})
    assert has_checks(graph)


async def test_a_loop_beside_such_a_session_still_gets_its_checks():
    graph = aiotf.Graph()
    n = graph.placeholder("int64", [])
    count = graph.while_loop(lambda i: i < n, lambda i: i + 1, graph.constant(0, "int64"))
    async with aiotf.Session(graph, config=AS_IT_IS) as static, aiotf.Session(graph) as other:
        assert [await session.run(count, {n: 3}) for session in (static, other)] == [3, 3]
    assert has_checks(graph)


@pytest.mark.parametrize("where", ["options", "config"])
async def test_tensorflows_own_timeout_ends_a_loop(exported_graph, where):
    config = protos.ConfigProto(operation_timeout_in_ms=50 if where == "config" else 0)
    async with aiotf.Session(exported_graph, config=config) as session:
        with pytest.raises(errors.DeadlineExceededError, match="50 ms"):
            options = protos.RunOptions(timeout_in_ms=50) if where == "options" else None
            await session.run("loop:0", {"n:0": FOR_EVER}, options=options)
        assert await session.run("loop:0", {"n:0": 10}, options=protos.RunOptions(timeout_in_ms=10**7)) == 45


async def test_staging_ops_that_are_added_to_an_open_session_leave_it_a_thread():
    graph = aiotf.Graph()
    async with aiotf.Session(graph, config=aiotf.Config(inter_op_threads=1)) as session, calls() as start:
        take, put = graph.op("Unstage", dtypes=["int32"], shared_name="s"), graph.op("Stage", [7], shared_name="s")
        taker = await start(session.run, take)
        await until_in_tensorflow()
        await session.run(put, timeout=60)
        assert await taker.outcome() == 7


@pytest.mark.slow
@pytest.mark.linux
async def test_only_a_graph_that_can_block_starts_the_wide_pool(exports):
    source = """
        import asyncio, os, sys, aiotf

        async def main():
            config = aiotf.Config(intra_op_threads=1, inter_op_threads=1)
            async with await aiotf.Model.load(sys.argv[1] + "/lstm", config=config) as model:
                await model.predict([[[0] * 4]])
                before = len(os.listdir("/proc/self/task"))
                async with aiotf.Session(aiotf.Graph.from_graph_def(sys.argv[1] + "/graph.pb"), config=config):
                    print(len(os.listdir("/proc/self/task")) - before)

        asyncio.run(main())
    """
    assert int(run_python(source, exports).stdout) >= 40


def residual_block(graph):
    """The sum is in a function, and its convolution and bias in the graph."""
    x = graph.placeholder("float32", [None, 4, 4, 2])
    kernel, y = graph.constant(np.ones((1, 1, 2, 2), np.float32)), x
    for _ in range(3):
        y = graph.op("BiasAdd", graph.op("Conv2D", y, kernel, strides=[1] * 4, padding="SAME"), [1.0, 2.0])
    left, right = (graph.placeholder("float32", [None, 4, 4, 2]) for _ in range(2))
    return x, graph.op(graph.to_function("add", [left, right], left + right), y, x)


@pytest.mark.parametrize(
    ("broken", "logged"),
    [(None, None), ("with_checks", "cannot be stopped between its ops"), ("with_guards", "not guarded against oneDNN")],
)
async def test_the_residual_guard_and_the_checks_each_outlive_a_failure_of_the_other(
    monkeypatch, caplog, broken, logged
):
    if broken:
        monkeypatch.setattr(means, broken, lambda *args: {}["a bug"])
    graph = aiotf.Graph()
    x, y = residual_block(graph)
    async with aiotf.Session(graph) as session:
        keep_graphs = b"\x28\x01"  # RunOptions.output_partition_graphs
        result, metadata = await session.run_with_metadata(y, {x: np.zeros((1, 4, 4, 2))}, options=keep_graphs)
    assert result[0, 0, 0].tolist() == [10, 11]
    assert (b"\x12\x15DebugGradientIdentity" in metadata, has_checks(graph)) == (
        broken != "with_guards",
        broken != "with_checks",
    )
    assert [logged in line and "a bug" in line for line in caplog.messages] == [True] * bool(broken)


@pytest.mark.everywhere
async def test_a_chain_stops_at_a_check(monkeypatch, one_worker):
    failures = []
    monkeypatch.setattr(RunPlan, "_as_users_error", lambda plan, job, error: failures.append(str(error)) or error)
    graph = aiotf.Graph()
    x = graph.placeholder("float32", [None, None])
    y = chain(x, x, 200)
    async with aiotf.Session(graph, executor=one_worker) as session, calls() as start:
        await session.run(y, {x: X})
        call = await start(session.run, y, {x: np.zeros((1000, 1000), np.float32)})
        await until_in_tensorflow()
        call.cancel()
        await session.run(x, {x: X})  # the only worker is free again
    assert ["-aiotf_check" in failure for failure in failures] == [True]
