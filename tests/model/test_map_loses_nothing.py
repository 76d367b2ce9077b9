"""`map` on a signature that writes, with `inputs=`, and what it leaves in `unanswered`."""

import itertools
import re
import threading

import anyio
import numpy as np
import pandas as pd
import pytest

import aiotf
from aiotf import errors
from tests.support import ROOT, HeldValue, until

pytestmark = pytest.mark.anyio


async def asynchronous(values):
    """It never waits while it holds a value, or a cancellation would lose that one here."""
    for value in values:
        yield value
        await anyio.lowlevel.checkpoint()


@pytest.fixture(params=[iter, asynchronous], ids=["sync", "async"])
def source(request):
    return request.param


@pytest.fixture
async def doubler():
    graph = aiotf.Graph()
    x = graph.placeholder("int32", [None])
    batching = aiotf.Batching()
    async with await aiotf.Model.from_graph(graph, inputs={"x": x}, outputs={"y": 2 * x}, batching=batching) as model:
        yield model


@pytest.fixture(params=[None, aiotf.Batching()], ids=["plain", "batched"])
async def hasher(request):
    """Its state depends on every input so far, and on their order."""
    graph = aiotf.Graph()
    x, state = graph.placeholder("int32", [None]), graph.variable(0)
    written = state.assign(graph.op("FloorMod", state * 31 + graph.op("Sum", x, 0), 10_007))
    names = {"inputs": {"x": x}, "outputs": {"y": 0 * x + state.read(control_inputs=[written])}}
    async with await aiotf.Model.from_graph(graph, **names, init=graph.initializer(), batching=request.param) as model:
        yield model


async def test_steps_that_write_run_in_order_and_only_when_asked_for(hasher, source):
    expected = list(itertools.accumulate(range(200), lambda state, x: (state * 31 + x) % 10_007))
    async with hasher.map(source([x] for x in itertools.count())) as results:
        assert [(await anext(results))["y"].item() for _ in expected] == expected
        await anyio.sleep(0.01)
    assert results.unanswered in ([], [[200]])
    assert (await hasher.predict([0]))["y"] == expected[-1] * 31 % 10_007


async def test_the_timeout_of_a_step_that_writes_starts_with_the_step(hasher):
    async with hasher.map(asynchronous([[1]]), timeout=60) as results:
        await until(lambda: results._calls)
        results._calls[0].deadline -= 120  # as if the consumer had come two minutes later
        assert (await anext(results))["y"] == 1


async def test_a_consumer_that_leaves_can_put_back_all_that_was_read(doubler):
    send, queue = anyio.create_memory_object_stream(1000)
    messages = [{"id": number} for number in range(1000)]
    with send, queue:
        for message in messages:
            send.send_nowait(message)
        async with doubler.map(queue, inputs=lambda message: [message["id"]]) as results:
            message, outputs = await anext(results)
            await until(lambda: queue.statistics().current_buffer_used < 900)
        assert (message is messages[0], outputs["y"]) == (True, 0)
        left = [queue.receive_nowait() for _ in range(queue.statistics().current_buffer_used)]
    assert results.unanswered
    assert list(map(id, results.unanswered + left)) == list(map(id, messages[1:]))


async def test_a_cancelled_block_lists_them_too(doubler):
    read = []

    async def source():
        for x in range(1000):
            read.append([x])
            yield read[-1]

    with anyio.CancelScope() as scope:
        async with doubler.map(source()) as results:
            async for _ in results:
                scope.cancel()
    assert len(read) > 1
    assert list(map(id, results.unanswered)) == list(map(id, read[1:]))


async def test_an_error_is_paired_with_its_item_or_leaves_it_unanswered(doubler, source):
    items = ["1", "one", "1.5", "", "2"]

    def parse(text):
        return [float(next(iter(text.split())))]

    async with doubler.map(source(items), inputs=parse, return_exceptions=True) as results:
        kinds = {item: type(outputs) async for item, outputs in results}
    assert kinds == dict(zip(items, [dict, ValueError, errors.InvalidArgumentError, RuntimeError, dict], strict=True))
    assert results.unanswered == []
    rest = iter(items)
    with pytest.raises(ValueError, match="one"):
        async with doubler.map(source(rest), inputs=parse) as results:
            async for item, _ in results:
                assert item == "1"
    assert [*results.unanswered, *rest] == items[1:]


async def test_a_buffer_that_is_refilled_is_listed_as_it_was_read(doubler):
    buffer = np.zeros(1, np.int32)

    def fill(number):
        buffer[:] = number
        return {"x": buffer}

    async with doubler.map(map(fill, range(4))) as results:
        await anext(results)
    assert [item["x"].item() for item in results.unanswered] == [1, 2, 3]
    async with doubler.map([1, 2, 3], inputs=fill) as results:
        assert [(item, outputs["y"].item()) async for item, outputs in results] == [(1, 2), (2, 4), (3, 6)]


async def test_the_items_of_a_table_are_tables_of_one_row(doubler):
    table = pd.DataFrame({"x": [1, 2, 3]}, index=list("abc"))
    async with doubler.map(table) as results:
        await anext(results)
    assert pd.concat(results.unanswered).equals(table[1:])
    async with doubler.map(table, inputs=lambda row: row + 1) as results:
        assert {row.index[0]: outputs["y"].item() async for row, outputs in results} == {"a": 4, "b": 6, "c": 8}


async def test_the_iterable_may_still_be_given_as_inputs(doubler):
    async with doubler.map(inputs=[[1], [2]]) as results:
        assert [outputs["y"].item() async for outputs in results] == [2, 4]
    for inputs in anyio.sleep, [[1]]:
        with pytest.raises(errors.InvalidArgumentError, match="inputs must be a plain function"):
            async with doubler.map([1], inputs=inputs):
                pass


async def test_the_docs_recipe_for_a_slow_source_frees_the_loop_and_loses_nothing(doubler):
    names, read, loop_ran = {"anyio": anyio}, [], threading.Event()
    exec(
        re.search(r"async def on_a_thread.*?yield item\n", (ROOT / "docs/models.md").read_text("utf-8"), re.S)[0], names
    )

    def slow():
        for number in itertools.count():
            read.append([number])
            assert number == 0 or loop_ran.wait(60)
            yield read[-1]

    async with doubler.map(names["on_a_thread"](slow())) as results:
        assert (await anext(results))["y"] == 0
        await until(lambda: len(read) == 2)
        threading.Timer(0.05, loop_ran.set).start()
    assert results.unanswered == read[1:]


async def test_a_step_waits_for_the_one_before_it_that_timed_out_but_still_runs(hasher):
    held = HeldValue([1])
    async with hasher.map([held, [2], [3]], timeout=60, return_exceptions=True) as results:
        with anyio.CancelScope() as scope:
            async with anyio.create_task_group() as group:
                group.start_soon(anext, results)
                await until(held.converting.is_set)
                scope.cancel()
        results._calls[0].deadline -= 120
        assert isinstance(await anext(results), errors.DeadlineExceededError)
        threading.Timer(0.1, held.release.set).start()
        assert (await anext(results))["y"] == 2
        assert held.release.is_set()
