"""A cancelled blocking op has no later effect, in a session or an eager context, even behind one that still waits."""

import contextlib
import threading

import anyio
import numpy as np
import pytest

import aiotf
from aiotf._core.job import unfinished_jobs
from aiotf._eager.cancel import Canceller
from aiotf._stopping import waiting_runs
from aiotf._stopping.queues import StopQueues
from tests.support import calls, until

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])

INTS = {"component_types": ["int32"]}


@contextlib.asynccontextmanager
async def opened(where):
    """Yields `make` for a resource, and `prepare`, which gives a function that runs an op and returns its value."""
    async with aiotf.Executor(workers=2) as executor:
        if where == "session":
            graph = aiotf.Graph()
            graph.op("QueueDequeueV2", graph.op("FIFOQueueV2", **INTS), **INTS)

            async def make(*args, **attrs):
                return graph.op(*args, **attrs)

            def prepare(*args, **attrs):
                return session.make_callable(graph.op(*args, **attrs))

            async with aiotf.Session(graph, executor=executor) as session:
                yield make, prepare
            return

        def prepare(*args, **attrs):
            async def run():
                async with context.stream() if where == "stream" else contextlib.nullcontext(context) as runner:
                    result = await runner.execute(*args, **attrs)
                    return None if result is None else await result.numpy()

            return run

        async with aiotf.EagerContext(executor=executor) as context:
            yield context.execute, prepare


async def let_it_wait(start, function):
    call = await start(function)
    # Nothing shows that an op has joined its queue's list. One that has not tests less, but still passes.
    await anyio.sleep(0.02)
    assert not call.done()
    return call


async def give_up(start, function, times=6):
    for _ in range(times):
        call = await let_it_wait(start, function)
        call.cancel()
        assert await call.outcome() == "cancelled"
        await until(lambda: not any(job.stopped for job in unfinished_jobs()))


@pytest.mark.parametrize("where", ["session", "eager", "stream"])
@pytest.mark.everywhere
async def test_a_cancelled_get_takes_no_item(where):
    async with opened(where) as (make, prepare), calls() as start:
        queue = await make("FIFOQueueV2", shapes=[[]], **INTS)
        get, put = prepare("QueueDequeueV2", queue, **INTS), prepare("QueueEnqueueV2", queue, [7])
        await put(), await get()
        first = await let_it_wait(start, get)
        await give_up(start, get)
        for _ in range(4):
            await put()
        assert await first.outcome() == 7
        assert await prepare("QueueSizeV2", queue)() == 3
        assert not [thread for thread in threading.enumerate() if thread.name == "aiotf-waiter"]


@on_asyncio
@pytest.mark.parametrize("where", ["session", "eager"])
async def test_a_cancelled_put_adds_no_item(where):
    async with opened(where) as (make, prepare), calls() as start:
        queue = await make("FIFOQueueV2", shapes=[[]], capacity=1, **INTS)
        get, put = prepare("QueueDequeueV2", queue, **INTS), prepare("QueueEnqueueV2", queue, [7])
        await put()
        first = await let_it_wait(start, put)
        await give_up(start, put)
        assert [await get(), await first.outcome(), await get()] == [7, None, 7]
        assert await prepare("QueueSizeV2", queue)() == 0


@on_asyncio
async def test_a_cancelled_take_leaves_a_barrier_its_items():
    async with opened("session") as (make, prepare), calls() as start:  # only graphs have barriers
        barrier = await make("Barrier", shapes=[[]], **INTS)
        take = prepare("BarrierTakeMany", barrier, 1, **INTS)
        await prepare("BarrierInsertMany", barrier, ["a"], [1], component_index=0)(), await take()
        first = await let_it_wait(start, take)
        await give_up(start, take)
        await prepare("BarrierInsertMany", barrier, ["b", "c", "d"], [2, 3, 4], component_index=0)()
        await first.outcome()
        assert await prepare("BarrierReadySize", barrier)() == 2


@on_asyncio
@pytest.mark.parametrize("where", ["session", "eager"])
async def test_a_cancelled_take_leaves_an_accumulator_its_gradients(where):
    async with opened(where) as (make, prepare), calls() as start:
        total = await make("ResourceConditionalAccumulator", dtype="float32", shape=[])
        take = prepare("ResourceAccumulatorTakeGradient", total, 1, dtype="float32")
        add = prepare("ResourceAccumulatorApplyGradient", total, np.int64(100), 2.0)
        await add(), await take()
        first = await let_it_wait(start, take)
        await give_up(start, take)
        await add(), await add()
        assert await first.outcome() == 2
        assert await prepare("ResourceAccumulatorNumAccumulated", total)() == 1


@on_asyncio
async def test_a_thread_whose_stack_is_used_up_is_replaced(monkeypatch):
    monkeypatch.setattr(waiting_runs, "_MOST_STEPS", 2)
    async with opened("session") as (make, prepare), calls() as start:
        queue = await make("FIFOQueueV2", shapes=[[]], **INTS)
        get, put = prepare("QueueDequeueV2", queue, **INTS), prepare("QueueEnqueueV2", queue, [7])
        await put(), await get()
        first = await let_it_wait(start, get)
        await give_up(start, get, times=10)
        assert sum(thread.name == "aiotf-waiter" for thread in threading.enumerate()) > 1
        await put(), await put(), await first.outcome()
        assert await prepare("QueueSizeV2", queue)() == 1


def test_the_deepest_call_fits_on_a_threads_stack():
    caller = waiting_runs._Caller()
    caller.steps = waiting_runs._MOST_STEPS
    assert caller.call(lambda: 7) == 7
    caller.end()


@on_asyncio
@pytest.mark.parametrize("where", ["session", "eager"])
async def test_a_put_right_after_a_cancelled_get_does_not_overtake_the_stop(where, monkeypatch):
    overtaken = threading.Event()

    def delayed(function):
        def wrapper(*args):
            if not threading.current_thread().name.startswith("aiotf-worker"):
                overtaken.wait(0.1)
            function(*args)

        return wrapper

    monkeypatch.setattr(StopQueues, "_send_stop", delayed(StopQueues._send_stop))
    monkeypatch.setattr(Canceller, "cancel", delayed(Canceller.cancel))
    monkeypatch.setattr("aiotf._stopping.queues._STOP_SECONDS", 60)
    async with opened(where) as (make, prepare), calls() as start:
        queue = await make("FIFOQueueV2", shapes=[[]], **INTS)
        get, put = prepare("QueueDequeueV2", queue, **INTS), prepare("QueueEnqueueV2", queue, [7])
        await put(), await get()
        call = await let_it_wait(start, get)
        call.cancel()
        await call.outcome()
        await put()
        overtaken.set()
        assert await prepare("QueueSizeV2", queue)() == 1
