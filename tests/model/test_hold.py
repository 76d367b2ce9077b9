"""`aiotf.testing.hold`."""

import anyio
import pytest

import aiotf
from aiotf import errors
from aiotf.testing import hold
from tests.support import calls

pytestmark = pytest.mark.anyio


async def adds_one(**settings):
    graph = aiotf.Graph()
    x = graph.placeholder("float32", [None])
    return await aiotf.Model.from_graph(graph, inputs={"x": x}, outputs={"y": x + 1}, **settings)


@pytest.mark.parametrize("batching", [None, aiotf.Batching(assume_independent=True)])
async def test_calls_wait_until_the_block_is_left(batching, one_worker):
    async with await adds_one(batching=batching, executor=one_worker) as model, calls() as start:
        async with hold(model) as held:
            started = [await start(model.predict, [x]) for x in range(5)]
            await held.wait_for(5)
            await one_worker.run(lambda: None)  # the only worker would have taken the calls first
            assert (model.stats().queued, model.stats().run_time.count) == (5, 0)
            with pytest.raises(errors.DeadlineExceededError):
                await held.wait_for(6, timeout=0.01)
        assert [(await call.outcome())["y"] for call in started] == [1, 2, 3, 4, 5]
        assert model.stats().batch_sizes == ({5: 1} if batching else {})


async def test_held_calls_fill_the_queue_time_out_and_are_cancelled():
    async with aiotf.Executor(1, max_queue=1) as executor, await adds_one(executor=executor) as model, calls() as start:
        async with hold(model) as held:
            with pytest.raises(errors.DeadlineExceededError):
                await model.predict([0], timeout=0.01)
            waiting = [await start(model.predict, [0]) for _ in range(2)]
            await held.wait_for(3)
            with pytest.raises(errors.OverloadedError):
                await model.predict([0])
            emptied = await start(held.wait_until_empty)
            waiting[0].cancel()
            await waiting[0].outcome()
            with pytest.raises(errors.DeadlineExceededError):
                await held.wait_until_empty(timeout=0.01)
            waiting[1].cancel()
            assert await emptied.outcome() is None
        await executor.run(lambda: None)
        assert model.stats().run_time.count == 0


async def test_it_holds_map_and_other_loops_across_a_reload_and_nests():
    async def mapped():
        async with model.map([[1], [2]]) as results:
            return [outputs["y"] async for outputs in results]

    async with await adds_one() as model, calls() as start:
        async with hold(model) as outer:
            await model.reload()
            async with hold(model) as inner:
                elsewhere = await start(anyio.to_thread.run_sync, anyio.run, model.predict, [7])
                here = await start(mapped)
                await inner.wait_for(3)
            await outer.wait_for(3)
            assert model.stats().queued == 3
        assert (await here.outcome(), (await elsewhere.outcome())["y"]) == ([2, 3], 8)


async def test_an_error_in_the_block_releases_the_calls():
    async with await adds_one() as model, calls() as start:
        with pytest.raises(ZeroDivisionError):
            async with hold(model) as held:
                call = await start(model.predict, [1])
                await held.wait_for(1)
                raise ZeroDivisionError
        assert (await call.outcome())["y"] == 2
    with pytest.raises(errors.InvalidArgumentError, match="not a str"):
        async with hold("model"):
            pass
