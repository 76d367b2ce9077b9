import asyncio
import functools
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import trio

import aiotf
from aiotf import errors
from aiotf._core.job import unfinished_jobs
from aiotf._core.reaper import wait_for_deferred
from aiotf._core.threads import background
from aiotf._loading import saved_model
from aiotf.testing import assert_no_leaks
from tests.support import FOR_EVER, HeldValue, block_until, calls, occupied, time_out_once, until, until_stoppable

pytestmark = pytest.mark.anyio


def sessions_alive():
    return aiotf.live_handles().get("session", 0)


async def test_close_refuses_new_work_finishes_accepted_work_and_frees(lone_session):
    value = HeldValue([[1, 2]])
    double = lone_session.make_callable("double:0", ["x:0"])
    async with calls() as start:
        running = await start(double, value)
        queued = await start(lone_session.run, "increment:0")
        closes = [await start(lone_session.aclose) for _ in range(2)]
        with pytest.raises(errors.ClosedError, match="session is closed"):
            await lone_session.run("increment")
        assert sessions_alive() == 1
        assert not any(close.done() for close in closes)
        value.release.set()
        assert (await running.outcome()).tolist() == [[2, 4]]
        assert await queued.outcome() == 1
        assert [await close.outcome() for close in closes] == [None, None]
    assert sessions_alive() == 0
    await lone_session.aclose()
    for use in lambda: double([[1, 2]]), lone_session.list_devices, lone_session.__aenter__:
        with pytest.raises(errors.ClosedError):
            await use()
    with pytest.raises(errors.ClosedError):
        lone_session.make_callable("double:0")


@pytest.mark.parametrize("fetch", ["loop:0", "dequeue:0"])
@pytest.mark.parametrize("closed", ["session", "executor"])
async def test_a_cancelled_close_drops_queued_work_and_aborts_running_work(lone_session, one_worker, fetch, closed):
    async with calls() as start:
        running = await start(lone_session.run, fetch, {"n:0": FOR_EVER})
        queued = await start(lone_session.run, "increment")
        await until_stoppable()
        closing = await start((lone_session if closed == "session" else one_worker).aclose)
        closing.cancel()
        assert await closing.outcome() == "cancelled"
        for call in running, queued:
            assert isinstance(error := await call.outcome(), errors.ClosedError)
            assert closed in str(error)


async def test_close_does_not_queue_behind_a_full_pool(lone_session, one_worker):
    async with occupied(one_worker):
        with anyio.fail_after(60):
            await lone_session.aclose()
        assert sessions_alive() == 0


async def test_close_waits_for_a_cancelled_run_that_cannot_be_stopped(lone_session):
    value = HeldValue([[1, 2]])
    async with calls() as start:
        call = await start(lone_session.run, "double:0", {"x:0": value})
        await until(value.converting.is_set)
        call.cancel()
        closing = await start(lone_session.aclose)
        assert not closing.done()
        value.release.set()
        await closing.outcome()
    assert sessions_alive() == 0


async def test_leaving_the_block_by_cancellation_aborts_other_tasks_runs(exported_graph):
    session = aiotf.Session(exported_graph)

    async def use():
        async with session:
            await anyio.sleep_forever()

    async with calls() as start:
        user = await start(use)
        blocked = await start(session.run, "dequeue:0")
        await until_stoppable()
        user.cancel()
        assert await user.outcome() == "cancelled"
        assert isinstance(await blocked.outcome(), errors.ClosedError)


async def test_leaving_the_block_by_an_error_closes_gracefully(exported_graph):
    with pytest.raises(KeyError):
        async with aiotf.Session(exported_graph):
            raise KeyError
    assert sessions_alive() == 0


@pytest.mark.parametrize("phase", ["queued", "warming up", "undelivered"])
async def test_a_cancelled_load_frees_its_late_result(exports, one_worker, phase):
    value = HeldValue([1])
    with assert_no_leaks(timeout=60):
        async with calls() as start, occupied(one_worker) as release:
            load = await start(aiotf.Model.load, exports / "adds_1", executor=one_worker, warmup={"x": value})
            if phase != "queued":
                release.set()
                await until(value.converting.is_set)
            if phase == "undelivered":
                value.release.set()
                block_until(lambda: not unfinished_jobs())
            load.cancel()
            assert await load.outcome() == "cancelled"
            value.release.set()
    assert value.converting.is_set() == (phase != "queued")


async def test_a_timed_out_session_load_is_freed(exports, one_worker, monkeypatch):
    loaded, release = threading.Event(), threading.Event()
    # The last step of a load, by when the session exists.
    monkeypatch.setattr(saved_model, "check_checkpoint", lambda *args: (loaded.set(), release.wait(60)))
    load = functools.partial(aiotf.Session.from_saved_model, exports / "adds_1", executor=one_worker)
    await time_out_once(loaded.is_set, load)
    assert sessions_alive() == 1
    release.set()
    await until(lambda: sessions_alive() == 0)


@pytest.mark.parametrize("load", [aiotf.Model.load, aiotf.Session.from_saved_model], ids=["model", "session"])
@pytest.mark.skipif(getattr(sys.flags, "context_aware_warnings", 0), reason="a worker's warning would not be caught")
async def test_a_dropped_object_warns_and_is_freed(exports, load):
    with pytest.warns(ResourceWarning, match="adds_1 was never closed"):
        await load(exports / "adds_1")
        await until(lambda: gc.collect() >= 0 and sessions_alive() == 0)


async def test_a_callable_keeps_its_session(exported_graph):
    constant = aiotf.Session(exported_graph).make_callable("constant:0")
    gc.collect()
    assert (await constant()).tolist() == [1, 2, 3]
    with pytest.warns(ResourceWarning):
        del constant
        await until(lambda: gc.collect() >= 0 and sessions_alive() == 0)


async def test_a_models_session_keeps_the_model(exports):
    session = (await aiotf.Model.load(exports / "adds_1")).session
    gc.collect()
    wait_for_deferred()
    assert await session.list_devices()
    await session._owner.aclose()


def new_uvloop():
    return pytest.importorskip("uvloop").new_event_loop()


RUNNERS = [lambda function: asyncio.run(function()), trio.run]
if sys.platform != "win32":
    import uvloop

    RUNNERS.insert(1, lambda function: uvloop.run(function()))


@pytest.mark.parametrize("batching", [None, aiotf.Batching()], ids=["plain", "batched"])
def test_one_model_serves_several_loops_at_once_and_closes_on_another(exports, batching):
    model = asyncio.run(aiotf.Model.load(exports / "adds_1", batching=batching))
    together = threading.Barrier(len(RUNNERS))

    async def use():
        together.wait()
        return [(await model.predict([index]))["y"].item() for index in range(200)]

    with ThreadPoolExecutor(len(RUNNERS)) as threads:
        results = list(threads.map(lambda run: run(use), RUNNERS))
    assert results == [list(range(1, 201))] * len(RUNNERS)
    trio.run(model.aclose)
    assert sessions_alive() == 0


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, new_uvloop], ids=["asyncio", "uvloop"])
def test_a_loop_that_closes_with_a_load_in_flight(exports, new_loop):
    value = HeldValue([1])
    loop = new_loop()
    loop.set_exception_handler(lambda loop, context: None)  # "Task was destroyed but it is pending"
    with assert_no_leaks(timeout=60):
        task = loop.create_task(aiotf.Model.load(exports / "adds_1", warmup={"x": value}))
        loop.run_until_complete(until(value.converting.is_set))
        loop.close()
        assert sessions_alive() == 1
        value.release.set()
    assert not task.done()


def test_close_stops_a_run_whose_loop_has_closed(exported_graph):
    session, loop = aiotf.Session(exported_graph), asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)
    task = loop.create_task(session.run("dequeue:0"))
    loop.run_until_complete(until_stoppable())
    loop.close()
    asyncio.run(asyncio.wait_for(session.aclose(), 60))
    assert not task.done()


def test_closing_models_wait_without_holding_a_thread(exports):
    async def main():
        async with aiotf.Executor(workers=1) as executor, calls() as start:
            models = [await aiotf.Model.load(exports / "adds_1", executor=executor) for _ in range(4)]
            async with occupied(executor):
                for model in models:
                    await start(model.predict, [1])
                closes = [await start(model.aclose) for model in models]
                await until(lambda: not background.running)
                assert not any(close.done() for close in closes)
            return [await close.outcome() for close in closes]

    assert asyncio.run(main()) == [None] * 4


def test_assert_no_leaks_says_what_outlived_the_block(exports):
    with pytest.raises(AssertionError, match=r"1 session \(model at .*adds_1\)"), assert_no_leaks(timeout=0):
        model = asyncio.run(aiotf.Model.load(exports / "adds_1"))
    value = HeldValue([1])
    with pytest.raises(AssertionError, match=r"1 job \(model at"), assert_no_leaks(timeout=0):
        asyncio.run(time_out_once(value.converting.is_set, functools.partial(model.predict, value)))
    value.release.set()
    asyncio.run(model.aclose())


def test_close_stops_a_call_of_map_whose_loop_has_closed(exports):
    model, loop = asyncio.run(aiotf.Model.load(exports / "toolbox")), asyncio.new_event_loop()

    async def consume():
        async with model.map([[FOR_EVER]], signature="loop") as results:
            await anext(results)

    loop.set_exception_handler(lambda loop, context: None)
    task = loop.create_task(consume())
    loop.run_until_complete(until_stoppable())
    loop.close()
    asyncio.run(asyncio.wait_for(model.aclose(), 60))
    assert not task.done()
