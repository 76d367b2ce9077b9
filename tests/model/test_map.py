import itertools

import anyio
import numpy as np
import pytest

import aiotf
from aiotf import errors
from tests.support import FOR_EVER, HeldValue, calls, occupied, until, until_stoppable

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[None, aiotf.Batching(8)], ids=["plain", "batched"])
async def model(request, exports, one_worker):
    async with await aiotf.Model.load(exports / "toolbox", executor=one_worker, batching=request.param) as model:
        yield model


async def asynchronous(values):
    for value in values:
        await anyio.lowlevel.checkpoint()
        yield value


@pytest.fixture(params=[iter, asynchronous], ids=["sync", "async"])
def source(request):
    return request.param


async def test_an_endless_source_is_read_a_bounded_way_ahead(model, source):
    taken = itertools.count()
    async with model.map(source([[next(taken)]] for _ in itertools.count()), read_ahead=10) as results:
        for index in range(100):
            assert (await anext(results))["y"] == 2 * index
    assert next(taken) <= 110
    with pytest.raises(errors.ClosedError):
        await anext(results)


async def test_errors_are_raised_in_order_or_returned_in_place(model, source):
    inputs = [[1], [99], "a", [2]]
    async with model.map(source(inputs), signature="look_up", return_exceptions=True) as results:
        first, out_of_range, text, last = [result async for result in results]
    assert (first["y"], last["y"]) == (10, 20)
    assert isinstance(out_of_range, errors.InvalidArgumentError)
    assert isinstance(text, errors.InvalidArgumentError)
    received = []
    with pytest.raises(errors.InvalidArgumentError, match="99"):
        async with model.map(source(inputs), signature="look_up") as results:
            async for result in results:
                received.append(result["y"])
    assert received == [10]


async def test_a_failing_source_delivers_what_came_before(model, source):
    received = []
    with pytest.raises(ZeroDivisionError):
        async with model.map(source([[1 / x]] for x in (1, 2, 0)), return_exceptions=True) as results:
            async for result in results:
                received.append(result["y"].item())
    assert received == [2, 1]


@pytest.mark.everywhere
async def test_leaving_early_stops_the_calls_and_closes_the_source(model):
    closed = []

    async def endless():
        try:
            while True:
                yield [FOR_EVER]
        finally:
            closed.append(True)

    async with model.map(endless(), signature="loop", read_ahead=3):
        await until_stoppable()
    assert closed
    assert (await model.predict([[1]], timeout=60))["y"] == 2
    assert model.stats().cancelled == 3


async def test_a_result_does_not_wait_for_the_next_input(model):
    answered = anyio.Event()

    async def dialogue():
        yield [[1]]
        await answered.wait()
        yield [[2]]

    async with model.map(dialogue()) as results:
        assert (await anext(results))["y"] == 2
        answered.set()
        assert [result["y"] async for result in results] == [4]


async def test_a_cancelled_wait_loses_no_result(model, source):
    value = HeldValue([[1]])
    async with model.map(source([value, [[2]]])) as results:
        with anyio.move_on_after(0.02):
            await anext(results)
        value.release.set()
        assert [result["y"] async for result in results] == [2, 4]


async def test_a_timeout_is_for_each_call(model, one_worker):
    async with occupied(one_worker), model.map([[[1]]] * 2, timeout=0.01, return_exceptions=True) as results:
        assert [type(result) async for result in results] == [errors.DeadlineExceededError] * 2


async def test_it_does_not_overload_a_short_queue(exports, source):
    async with (
        aiotf.Executor(workers=1, max_queue=2) as executor,
        await aiotf.Model.load(exports / "adds_1", executor=executor) as model,
        model.map(source([x] for x in range(100)), read_ahead=50) as results,
    ):
        assert [result["y"].item() async for result in results] == list(range(1, 101))


async def test_mistakes_are_named(model):
    for inputs, arguments in ({"x": [[1]]}, {}), (3, {}), ([], {"signature": "no"}), ([], {"read_ahead": 0}):
        with pytest.raises(errors.InvalidArgumentError):
            async with model.map(inputs, **arguments):
                pass


@pytest.mark.parametrize("columns", [1, 1_100_000], ids=["copied", "too large to copy"])
async def test_a_source_may_reuse_its_buffer(model, source, columns):
    def refill(inputs):
        for index in range(6):
            inputs["x"][:] = index
            yield inputs

    async with model.map(source(refill({"x": np.empty((1, columns), np.float32)}))) as results:
        assert [result["y"][0, -1] async for result in results] == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("queued", [False, True])
async def test_leaving_the_block_wakes_another_task_that_waits(model, one_worker, queued):
    async with calls() as start, occupied(one_worker) as release:
        async with model.map([[FOR_EVER]], signature="loop") as results:
            waiter = await start(anext, results)
            if not queued:
                release.set()
                await until_stoppable()
        assert isinstance(await waiter.outcome(), errors.ClosedError)


async def test_a_cancelled_scope_gets_no_result_that_is_ready(exports):
    taken = []
    async with await aiotf.Model.load(exports / "adds_1") as model, model.map([[0]] * 8, read_ahead=8) as results:
        with anyio.CancelScope() as scope:
            async for result in results:
                taken.append(result)
                await until(lambda: model.stats().run_time.count == 8 and not model.stats().running)
                scope.cancel()
        assert len(taken) == 1
        assert len([result async for result in results]) == 7
