import asyncio
import contextlib
import functools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotf
from aiotf import Batching, errors
from aiotf._calls import batcher
from tests.support import FOR_EVER, HeldValue, calls, occupied, until, until_stoppable

pytestmark = pytest.mark.anyio


@pytest.fixture
async def load(exports, one_worker):
    async with contextlib.AsyncExitStack() as stack:

        async def load(*args, executor=one_worker, **kwargs):
            # Several of these signatures tell the size of their batch, which the checks would take amiss.
            batching = Batching(*args, **{"assume_independent": True, **kwargs})
            model = await aiotf.Model.load(exports / "toolbox", executor=executor, batching=batching)
            return await stack.enter_async_context(model)

        yield load


def column(results, name):
    return [result[name].tolist() for result in results]


@pytest.mark.everywhere
async def test_waiting_calls_are_joined_up_to_max_size(load, together):
    model = await load(4)
    results = await together(model.predict, [[[1]], [[2], [3]], [[4], [5]], np.array([[6]], np.int8), [[7]], [[8]]])
    assert column(results, "y") == [[[2]], [[4], [6]], [[8], [10]], [[12]], [[14]], [[16]]]
    assert column(results, "batch") == [[3], [3, 3], [4, 4], [4], [4], [1]]
    assert model.stats().batch_sizes == {1: 1, 3: 1, 4: 1}


async def test_a_result_holds_only_its_own_rows(load, together):
    for result in await together((await load()).predict, [[[1]], [[2]]]):
        assert result["y"].base is None
        assert result["y"].flags.writeable


async def test_only_calls_that_agree_are_joined(load, together):
    results = await together((await load()).predict, [[[1]], [[1, 2]], [[3]], np.empty((0, 1)), [[3, 4]], [[5]]])
    assert column(results, "batch") == [[3], [2], [3], [], [2], [3]]


async def test_a_busy_group_does_not_starve_another(load, together, monkeypatch):
    model, widths, take = await load(2), [], batcher.Batch.take

    def recorded(batch, calls):
        widths.extend(call.arrays[0].shape[1] for call in calls)
        take(batch, calls)

    monkeypatch.setattr(batcher.Batch, "take", recorded)
    await together(model.predict, [[[1]], [[1, 2]]] + [[[1]]] * 20)
    assert model.stats().batch_sizes == {1: 2, 2: 10}
    assert widths.index(2) == 2


async def test_padding_takes_a_named_value(load, together):
    model = await load(pad_values={"x": 100})
    results = await together(model.predict, [[[1]], [[1, 2, 3]], [[1, 2], [3, 4]]], signature="row_sum")
    assert column(results, "y") == [[201], [6], [103, 107]]


@pytest.mark.parametrize(("shared", "one", "two"), [(["by"], [1.0], [2.0]), ((), 1.0, 2.0)], ids=["named", "scalar"])
async def test_shared_inputs_group_calls_by_value(load, together, shared, one, two):
    inputs = [{"x": [[x]], "by": by} for x, by in [(1, one), (2, two), (3, one)]]
    results = await together((await load(shared=shared)).predict, inputs, signature="scale")
    assert column(results, "y") == [[[1]], [[4]], [[3]]]
    assert column(results, "batch") == [[2], [1], [2]]


async def test_a_large_call_is_split_and_rejoined(load):
    result = await (await load(4)).predict(np.arange(10)[:, None])
    assert result["y"].ravel().tolist() == list(range(0, 20, 2))
    assert result["batch"].tolist() == [4] * 8 + [2] * 2


async def test_allowed_sizes(load, together):
    model = await load(allowed_sizes=[2, 4])
    results = await together(model.predict, [[[1]], [[2]], [[3]], np.ones((5, 1))])
    assert column(results, "y") == [[[2]], [[4]], [[6]], [[2]] * 5]
    assert column(results, "batch") == [[4], [4], [4], [4, 4, 4, 4, 2]]
    await model.predict([1], signature="count_and_look_up")  # a row that fills a batch would be counted too
    assert (await model.predict(signature="seen"))["seen"] == 1


async def test_strings_and_fixed_shapes(load, together):
    model = await load()
    shouted = await together(model.predict, [["a\0"], [b"b", "c"]], signature="shout")
    assert column(shouted, "text") == [[b"A\0"], [b"B", b"C"]]
    assert column(await together(model.predict, [[1], [2]], signature="fixed"), "y") == [[2], [3]]
    assert column(await together(model.predict, [None, None], signature="seen"), "seen") == [0, 0]


async def test_a_bad_call_fails_alone(load, together):
    model = await load()
    results = await together(model.predict, [[99], [1], [2], [1.5], [3], [-7], [4]], signature="look_up")
    failed = [index for index, result in enumerate(results) if isinstance(result, errors.InvalidArgumentError)]
    assert failed == [0, 3, 5]
    assert "indices[0] = -7" in str(results[5])
    assert column([results[index] for index in (1, 2, 4, 6)], "y") == [[10], [20], [30], [40]]
    good, bad = await together(model.predict, [[aiotf.encode_example({"x": 2.0})], [b"\xff"]], signature="parse")
    assert good["x"].tolist() == [2]
    assert isinstance(bad, errors.InvalidArgumentError)


@pytest.mark.parametrize(("retry", "signature", "seen"), [(False, "look_up", 0), (True, "count_and_look_up", 2)])
async def test_no_retry_when_turned_off_or_state_is_written(load, together, retry, signature, seen):
    model = await load(retry=retry)
    first, second = await together(model.predict, [[1], [99]], signature=signature)
    assert isinstance(first, errors.InvalidArgumentError)
    assert isinstance(second, errors.InvalidArgumentError)
    assert first is not second
    assert (await model.predict(signature="seen"))["seen"] == seen


@pytest.mark.slow  # With oneDNN, TensorFlow's allocator waits 10 s before it gives up.
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_row_too_large_to_pad_to_fails_alone(load, together):
    huge = np.broadcast_to(np.float32(1), (1, 2**46))
    first, failed, last = await together((await load(pad_values={"x": 0})).predict, [[[1]], huge, [[2]]])
    assert (first["y"], last["y"]) == (2, 4)
    assert isinstance(failed, errors.ResourceExhaustedError)


async def test_a_lone_caller_never_overloads(load):
    async with aiotf.Executor(workers=1, max_queue=0) as executor:
        model = await load(executor=executor)
        for index in range(300):
            assert (await model.predict([[index]]))["y"] == 2 * index


async def test_a_call_whose_inputs_differ_in_rows_runs_alone(load, together):
    results = await together((await load()).predict, [{"a": [1, 2], "b": [b]} for b in (1, 5)], signature="pair")
    assert column(results, "y") == [[2, 3], [6, 7]]


async def test_cancelled_and_expired_calls_are_dropped(load, one_worker):
    model = await load()
    predict = functools.partial(model.predict, signature="count_and_look_up")
    async with calls() as start:
        async with occupied(one_worker):
            kept, cancelled = await start(predict, [1]), await start(predict, [2, 2])
            with pytest.raises(errors.DeadlineExceededError):
                await predict([3, 3, 3], timeout=0.01)
            cancelled.cancel()
        assert (await kept.outcome())["y"] == 10
    assert (await model.predict(signature="seen"))["seen"] == 1


async def test_a_call_cancelled_while_it_is_converted_is_dropped(load):
    model, value = await load(), HeldValue([1])
    async with calls() as start:
        call = await start(model.predict, value, signature="count_and_look_up")
        await until(value.converting.is_set)
        call.cancel()
        await call.outcome()
        value.release.set()
    assert (await model.predict(signature="seen"))["seen"] == 0


async def test_a_batch_is_stopped_when_its_last_caller_leaves(load, one_worker):
    model = await load()
    async with calls() as start:
        async with occupied(one_worker):
            first, last = [await start(model.predict, [FOR_EVER], signature="loop") for _ in range(2)]
        await until_stoppable()
        first.cancel()
        await first.outcome()
        with pytest.raises(errors.DeadlineExceededError):
            await one_worker.run(abs, 1, timeout=0.05)
        assert not last.done()
        last.cancel()
        assert (await model.predict([5], signature="loop", timeout=60))["y"] == 5


async def test_max_delay_holds_a_batch_open_until_it_is_full_or_due_or_closed(load):
    model = await load(3, max_delay=1000)
    async with calls() as start:
        held = []
        for _ in range(3):
            value = HeldValue([[1]])
            value.release.set()
            held.append(await start(model.predict, value))
            await until(value.converting.is_set)  # a worker has it before the next arrives
        assert column([await call.outcome() for call in held], "batch") == [[3]] * 3
        last = await start(model.predict, [[1]])
        await model.aclose()
        assert (await last.outcome())["batch"] == 1
    assert (await (await load(3, max_delay=0.01)).predict([[1]], timeout=60))["batch"] == 1


async def test_max_queue_counts_batched_calls(load):
    async with aiotf.Executor(workers=1, max_queue=3) as executor, calls() as start:
        model = await load(executor=executor)
        async with occupied(executor):
            accepted = [await start(model.predict, [[1]]) for _ in range(3)]
            with pytest.raises(errors.OverloadedError):
                await model.predict([[1]])
            assert (model.stats().queued, model.stats().overloaded) == (3, 1)
        assert column([await call.outcome() for call in accepted], "batch") == [[3]] * 3


async def test_a_cancelled_close_answers_every_batched_call(load):
    model = await load()
    async with calls() as start:
        running = await start(model.predict, [FOR_EVER], signature="loop")
        await until_stoppable()
        queued = await start(model.predict, [[1]])
        (await start(model.aclose)).cancel()
        for call in running, queued:
            assert isinstance(await call.outcome(), errors.ClosedError)


async def test_a_batched_callable(lone_session, together):
    batching = Batching(shared=["offset"], assume_independent=True)
    shift = lone_session.make_callable({"y": "shifted:0", "count": "increment"}, ["x:0", "offset:0"], batching=batching)
    results = await together(lambda x: shift([[x, x]], 10), [1, 2, 3, 4])
    assert column(results, "y") == [[[11, 11]], [[12, 12]], [[13, 13]], [[14, 14]]]
    assert results[0]["count"] is None
    assert await lone_session.run("read_count:0") == 1


async def test_bad_settings_are_named(load, lone_session):
    for name, value in {"max_size": 0, "max_delay": -1, "pad_values": 0, "allowed_sizes": 4}.items():
        with pytest.raises(errors.InvalidArgumentError, match=name):
            Batching(**{name: value})
    with pytest.raises(errors.InvalidArgumentError, match="Did you mean 'ids'"):
        await load(shared="idz")
    with pytest.raises(errors.InvalidArgumentError, match="pad value"):
        await load(pad_values={"ids": 0.5})
    with pytest.raises(errors.InvalidArgumentError, match="'n:0'"):
        lone_session.make_callable("double:0", ["x:0"], batching=Batching(shared=["n:0"]))


@pytest.mark.parametrize("batching", [None, Batching()], ids=["plain", "batched"])
@pytest.mark.slow
def test_a_hundred_thousand_calls_wait_their_turn(exports, batching):
    rows = np.arange(100_000, dtype=np.float32)[:, None]

    async def main():
        async with await aiotf.Model.load(exports / "adds_1", batching=batching) as model:
            return await asyncio.gather(*map(model.predict, rows))

    np.testing.assert_array_equal([result["y"] for result in asyncio.run(main())], rows + 1)


@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(
    requests=st.lists(st.lists(st.integers(0, 11), max_size=7), min_size=1, max_size=25),
    batching=st.builds(Batching, st.integers(1, 9), allowed_sizes=st.sampled_from([(), (1, 3, 8), (4,)])),
)
def test_each_caller_gets_what_it_would_have_got_alone(exports, requests, batching):
    async def main():
        async with await aiotf.Model.load(exports / "toolbox", batching=batching) as model:
            predictions = (model.predict(ids, signature="look_up") for ids in requests)
            return await asyncio.gather(*predictions, return_exceptions=True)

    for ids, result in zip(requests, asyncio.run(main()), strict=True):
        if max(ids, default=0) >= 10:
            assert isinstance(result, errors.InvalidArgumentError)
        else:
            assert result["y"].tolist() == [10 * index for index in ids]


async def test_padded_calls_are_grouped_by_size(load, together):
    model = await load(pad_values={"x": 0})

    async def predict(length):
        return (await model.predict(np.ones((1, length))))["y"].shape[1]

    assert await together(predict, [200, 3, 30, 5, 210, 29]) == [210, 5, 30, 5, 210, 30]
    assert model.stats().batch_sizes == {2: 3}


async def test_map_looks_far_enough_ahead_to_fill_batches_of_each_length(load, one_worker):
    model, lengths = await load(4, pad_values={"x": 0}), [10 * 2**power for power in range(8)] * 4

    async def widths():
        async with model.map(np.ones((1, length)) for length in lengths) as results:
            return [result["y"].shape[1] async for result in results]

    async with calls() as start:
        async with occupied(one_worker):
            mapping = await start(widths)
            await until(lambda: model.stats().queued == len(lengths))
        assert await mapping.outcome() == lengths
    assert model.stats().batch_sizes == {4: 8}


async def test_large_rows_make_small_batches(load, together):
    model = await load()
    await together(model.predict, [np.ones((1, 224 * 224 * 3), np.float32)] * 12)
    assert max(model.stats().batch_sizes) < 6


async def test_a_large_shared_input_is_not_copied_to_be_compared(one_worker, together):
    graph, table = aiotf.Graph(), np.arange(2_500_000, dtype=np.float32)
    ids, values = graph.placeholder("int32", [None]), graph.placeholder("float32", [None])
    async with aiotf.Session(graph, executor=one_worker) as session:
        look_up = session.make_callable(
            graph.op("Gather", values, ids), [ids, values], batching=Batching(shared=[values])
        )
        other = table + 1
        tracemalloc.start()
        try:
            results = await together(lambda pair: look_up(*pair), [([n], (table, other)[n % 2]) for n in range(8)])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert [result.item() for result in results] == [0, 2, 2, 4, 4, 6, 6, 8]
    assert peak < table.nbytes / 2


async def test_a_delay_looks_at_each_group_a_bounded_number_of_times(load, together, monkeypatch):
    looks, oldest = [], batcher.Group.oldest
    monkeypatch.setattr(batcher.Group, "oldest", lambda group: looks.append(None) or oldest(group))
    model = await load(max_delay=1e-9)
    results = await together(model.predict, [{"x": [[1]], "by": by} for by in range(200)], signature="scale")
    assert column(results, "y") == [[[by]] for by in range(200)]
    assert 200 <= len(looks) < 20 * 200


async def test_a_slow_row_whose_caller_has_left_does_not_hold_up_the_rest(load, one_worker):
    model = await load(assume_independent=False)
    async with calls() as start:
        async with occupied(one_worker):
            first, slow, last = [await start(model.predict, [n], signature="loop") for n in (3, FOR_EVER, 4)]
        await until_stoppable()
        slow.cancel()
        assert column([await first.outcome(), await last.outcome()], "y") == [[3], [4]]
    assert model.stats().wait_time.count == 3


async def test_a_caller_who_leaves_stops_its_half_of_a_failed_batch(one_worker):
    graph = aiotf.Graph()
    n = graph.placeholder("int64", [None])
    longest = graph.op("Max", n, 0) // graph.op("Sign", graph.op("Min", n, 0))  # a row of 0 fails its batch
    (count,) = graph.while_loop(lambda i: i < longest, lambda i: [i + 1], [graph.constant(0, "int64")])
    ends = {"inputs": {"n": n}, "outputs": {"y": n + count * 0}}
    model = await aiotf.Model.from_graph(graph, **ends, executor=one_worker, batching=Batching())
    async with model, calls() as start:
        async with occupied(one_worker):
            endless, good, bad = [await start(model.predict, [n]) for n in (FOR_EVER, 3, 0)]
        await until(lambda: model.stats().batch_sizes.get(3))
        await until_stoppable()
        endless.cancel()
        assert (await good.outcome())["y"] == 3
        assert isinstance(await bad.outcome(), errors.InvalidArgumentError)
