import asyncio
import sys
import time

import anyio
import numpy as np
import pytest

import aiotf
from aiotf import errors
from aiotf._core.job import unfinished_jobs
from aiotf._values import protos
from tests.support import FOR_EVER, HeldValue, block_until, calls, occupied, until, until_stoppable

pytestmark = pytest.mark.anyio

ENDLESS = ["loop:0", "loop_v1:0", "loop_in_function:0", "loop_in_kernel:0", "dequeue:0", "call/PartitionedCall"]
on_asyncio = pytest.mark.parametrize(
    "anyio_backend",
    [("asyncio", {}), pytest.param(("asyncio", {"use_uvloop": True}), marks=pytest.mark.posix)],
    ids=["asyncio", "uvloop"],
)


async def count(session):
    return await session.run("read_count:0", timeout=60)


async def test_cancelled_before_the_start_it_never_runs(lone_session):
    for _ in range(20):
        with anyio.CancelScope() as scope:
            scope.cancel()
            await lone_session.run("increment")
        assert scope.cancelled_caught
    with pytest.raises(errors.DeadlineExceededError):
        await lone_session.run("increment", timeout=0)
    assert await count(lone_session) == 0


async def test_cancelled_while_queued_it_never_runs(lone_session, one_worker):
    async with calls() as start:
        async with occupied(one_worker) as release:
            call = await start(lone_session.run, "increment")
            call.cancel()
            release.set()
            block_until(lambda: not unfinished_jobs())  # the worker gets to the job before the loop gets to the task
        assert await call.outcome() == "cancelled"
    assert await count(lone_session) == 0


@pytest.mark.everywhere
async def test_expired_while_queued_it_never_runs(lone_session, one_worker):
    async with occupied(one_worker):
        with pytest.raises(errors.DeadlineExceededError):
            await lone_session.run("increment", timeout=0.01)
    assert await count(lone_session) == 0


async def test_cancelled_while_converting_it_resumes_at_once_and_never_runs(lone_session):
    value = HeldValue([[1, 2]])
    async with calls() as start:
        call = await start(lone_session.run, ["increment", "double:0"], {"x:0": value})
        await until(value.converting.is_set)
        call.cancel()
        assert await call.outcome() == "cancelled"
        value.release.set()
    assert await count(lone_session) == 0


@pytest.mark.parametrize("fetch", ENDLESS)
@pytest.mark.everywhere
async def test_cancelled_while_running_it_stops(lone_session, fetch):
    async with calls() as start:
        for _ in range(3):
            call = await start(lone_session.run, fetch, {"n:0": FOR_EVER})
            await until_stoppable()
            call.cancel()
            assert await call.outcome() == "cancelled"
            assert await lone_session.run("loop:0", {"n:0": 10}, timeout=60) == 45


async def test_cancelled_when_finished_but_undelivered(lone_session):
    value = HeldValue([[1, 2]])
    async with calls() as start:
        call = await start(lone_session.run, ["increment", "double:0"], {"x:0": value})
        await until(value.converting.is_set)
        value.release.set()
        block_until(lambda: not unfinished_jobs())
        call.cancel()
        assert await call.outcome() == "cancelled"
    assert await count(lone_session) == 1


@pytest.mark.parametrize("fetch", ENDLESS)
async def test_a_timeout_stops_a_run_that_is_well_under_way(lone_session, fetch):
    await lone_session.run("enqueue", {"n:0": 1})
    await lone_session.run(fetch, {"n:0": 1})
    with pytest.raises(errors.DeadlineExceededError):
        await lone_session.run(fetch, {"n:0": FOR_EVER}, timeout=0.03)
    assert await count(lone_session) == 0


@on_asyncio
async def test_asyncios_own_ways_of_cancelling(lone_session):
    def endless():
        return lone_session.run("loop:0", {"n:0": FOR_EVER})

    task = asyncio.ensure_future(endless())
    await until_stoppable()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(endless(), 0.02)
    if sys.version_info >= (3, 11):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.02):
                await endless()

        async def cancel_self_first():
            asyncio.current_task().cancel()
            await lone_session.run("increment")

        await asyncio.wait([asyncio.ensure_future(cancel_self_first())])
    assert await count(lone_session) == 0


async def test_a_keras_lstm_stops(exports, one_worker):
    short, long = np.ones((1, 3, 4), np.float32), np.ones((1, 1_000_000, 4), np.float32)
    async with await aiotf.Model.load(exports / "lstm", executor=one_worker) as model, calls() as start:
        expected = await model.predict(short)
        call = await start(model.predict, long)
        await until_stoppable()
        (job,) = unfinished_jobs()
        job.discard = lambda outputs: finished.append(outputs)
        finished = []
        call.cancel()
        np.testing.assert_equal(await model.predict(short), expected)
        assert not finished


async def test_runs_beside_a_stopped_one_go_on(session):
    async with calls() as start:
        kept = [await start(session.run, "dequeue:0") for _ in range(2)]
        loops = [await start(session.run, "loop:0", {"n:0": FOR_EVER}) for _ in range(3)]
        stopped = await start(session.run, "dequeue:0")
        await until_stoppable(6)
        for call in stopped, *loops[1:]:
            call.cancel()
        await until(lambda: len(unfinished_jobs()) == 3)
        assert await session.run("loop:0", {"n:0": 1000}) == 499_500
        for value in 7, 8:
            await session.run("enqueue", {"n:0": value})
        assert sorted([await call.outcome() for call in kept]) == [7, 8]
        assert not loops[0].done()


@pytest.mark.parametrize(
    ("fetch", "options"),
    [("loop_in_kernel:0", None), (["loop:0", "dequeue:0"], None), ("loop:0", protos.RunOptions(timeout_in_ms=10**7))],
    ids=["in a kernel", "beside a queue", "with options"],
)
async def test_loops_on_tensorflows_pool_starve_neither_their_stops_nor_other_runs(exported_graph, fetch, options):
    async with aiotf.Session(exported_graph, config=aiotf.Config(inter_op_threads=1)) as session, calls() as start:
        await session.run("enqueue", {"n:0": 1})
        await session.run(fetch, {"n:0": 1})
        loops = [await start(session.run, fetch, {"n:0": FOR_EVER}, options=options) for _ in range(3)]
        await until_stoppable(3)
        for _ in range(4):  # the tuner tries both places
            assert (await session.run("double:0", {"x:0": [[1, 2]]}, timeout=60)).tolist() == [[2, 4]]
        for loop in loops:
            loop.cancel()
        await until(lambda: not unfinished_jobs())


async def test_a_stop_that_races_with_the_finish_disturbs_no_later_run(lone_session):
    random = np.random.default_rng(0)
    add_up = lone_session.make_callable("loop:0", ["n:0"])
    await add_up(1)
    async with calls() as start:
        for _ in range(150):
            call = await start(add_up, int(random.integers(200)))
            time.sleep(random.random() / 2000)
            call.cancel()
            assert await add_up(10) == 45


async def test_a_failed_run_leaves_later_ones_stoppable(lone_session):
    for _ in range(3):
        with pytest.raises(errors.InvalidArgumentError, match="'x'"):
            await lone_session.run(["loop:0", "double:0"], {"n:0": 3})
        with pytest.raises(errors.DeadlineExceededError):
            await lone_session.run("loop:0", {"n:0": FOR_EVER}, timeout=0.02)
    assert await count(lone_session) == 0


async def test_a_branch_not_taken_does_not_hang_a_stoppable_run(lone_session):
    assert await lone_session.run("dead", {"n:0": 3}, timeout=60) is None
    with pytest.raises(errors.InvalidArgumentError, match="does not have value"):
        await lone_session.run("dead:0", {"n:0": 3}, timeout=60)


async def test_a_fetch_inside_a_loop_is_explained(lone_session):
    inside = next(op for op in lone_session.graph if op.type == "NextIteration").outputs[0]
    with pytest.raises(errors.InvalidArgumentError, match="inside a while loop"):
        await lone_session.run(inside, {"n:0": 3}, timeout=60)


async def test_a_tensor_inside_a_loop_can_be_fetched_if_feeds_cut_it_off(lone_session):
    step = next(op for op in lone_session.graph if op.type == "NextIteration").inputs[0].op
    while step.type != "AddV2":
        step = step.inputs[0].op
    assert await lone_session.run(step.outputs[0], dict(zip(step.inputs, (2, 5), strict=True))) == 7


async def test_a_short_run_pays_nothing_for_stopping_and_the_added_nodes_stay_hidden(exports):
    graph = aiotf.Graph.from_graph_def(exports / "graph.pb")
    names, graph_def = [operation.name for operation in graph], protos.GraphDef.FromString(graph.to_graph_def())
    async with aiotf.Session(graph) as session:
        graphs = {"options": b"\x28\x01"}  # RunOptions.output_partition_graphs
        assert b"aiotf_" not in (await session.run_with_metadata("double:0", {"x:0": [[1, 2]]}, **graphs))[1]
        assert b"aiotf_" in (await session.run_with_metadata("loop:0", {"n:0": 1}, **graphs))[1]
    assert [operation.name for operation in graph] == names
    assert len(protos.GraphDef.FromString(graph.to_graph_def()).node) == len(graph_def.node)


@pytest.mark.parametrize(
    "config",
    [
        protos.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}}),
        aiotf.Config(device_count={"CPU": 2}),
    ],
    ids=["no optimizer", "two devices"],
)
async def test_stopping_works_under_other_settings(exported_graph, one_worker, config):
    async with aiotf.Session(exported_graph, executor=one_worker, config=config) as session:
        for n in 3, FOR_EVER, FOR_EVER:
            with anyio.move_on_after(60 if n == 3 else 0.03):
                await session.run("loop_in_function:0", {"n:0": n})
        assert await session.run("loop:0", {"n:0": 10}, timeout=60) == 45


async def test_a_session_that_takes_no_new_nodes_still_runs_loops(exports):
    config = protos.ConfigProto(experimental={"optimize_for_static_graph": True})
    async with await aiotf.Model.load(exports / "toolbox", config=config) as model:
        assert (await model.predict([3], signature="loop"))["y"] == 3
