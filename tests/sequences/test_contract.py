"""The contract, for sequences: cancelling, order, closing, dropping, reloading, and several loops."""

import asyncio
import gc
import threading

import anyio
import numpy as np
import pytest

import aiotf
from aiotf import errors
from aiotf.testing import assert_no_leaks, hold
from tests.support import FOR_EVER, HeldValue, block_until, calls, until, until_stoppable
from tests.support.sequences import PADDED, STATE, assert_same, resident_tensors

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize(
        ("anyio_backend", "batching"),
        [
            pytest.param("asyncio", PADDED, id="asyncio-batched"),
            pytest.param("trio", None, id="trio-alone"),
            pytest.param("asyncio", None, id="asyncio-alone", marks=pytest.mark.slow),
            pytest.param("trio", PADDED, id="trio-batched", marks=pytest.mark.slow),
        ],
    ),
]


def step(x, turns=0):
    return {"inputs": {"x": [x], "turns": [turns]}, "signature": "looping"}


async def begun(model):
    """A sequence whose history is large enough to stay in its tensor."""
    sequence = model.sequence(STATE)
    await sequence.predict([[1] * 10], signature="begin")
    return sequence


async def added(sequence):
    """What the steps after `begun` have put into the history."""
    return (2 * (await sequence.state())["history"][0, 10:, 0]).tolist()


async def test_a_step_that_ends_early_at_any_moment_leaves_the_state_as_it_was(load, batching, one_worker):
    async with await load(batching=batching, executor=one_worker) as model, calls() as start:
        sequence = await begun(model)
        before = await sequence.state()

        with anyio.CancelScope() as scope:  # before it is called
            scope.cancel()
            await sequence.predict(**step(1))
        async with hold(model) as held:  # while it waits
            call = await start(sequence.predict, **step(2))
            call.cancel()
            await held.wait_until_empty()
            with pytest.raises(errors.DeadlineExceededError):
                await sequence.predict(**step(3), timeout=0.01)
        value = HeldValue([4])  # while its inputs are converted
        call = await start(sequence.predict, value, signature="masked")
        await until(value.converting.is_set)
        call.cancel()
        assert await call.outcome() == "cancelled"
        value.release.set()
        assert_same(await sequence.state(), before)
        call = await start(sequence.predict, **step(5, FOR_EVER))  # while it runs
        await until_stoppable()
        call.cancel()
        with pytest.raises(errors.DeadlineExceededError):
            await sequence.predict(**step(6, FOR_EVER), timeout=0.05)
        async with hold(model):  # when its answer is ready, but its task has not been woken
            call = await start(sequence.predict, **step(7))
        block_until(lambda: not model.stats().queued + model.stats().running)
        call.cancel()
        assert await call.outcome() == "cancelled"
        with pytest.raises(errors.InvalidArgumentError, match="NaN") as kept_error:
            await sequence.predict(**step(np.nan))

        assert_same(await sequence.state(), before)
        await sequence.predict(**step(8))
        assert await added(sequence) == [8]
        await sequence.aclose()
        assert not resident_tensors() and kept_error.value


async def test_steps_run_in_the_order_of_their_calls_without_those_that_fail(load, batching):
    async with await load(batching=batching) as model, await begun(model) as sequence, calls() as start:
        endless = await start(sequence.predict, **step(0, FOR_EVER))
        steps = [await start(sequence.predict, **step(x)) for x in (1, 2, np.nan, 3)]
        between = await start(added, sequence)
        last = await start(sequence.predict, **step(4))
        with pytest.raises(errors.DeadlineExceededError):
            await sequence.predict(**step(5), timeout=0.01)
        async with await begun(model) as other:
            await other.predict(**step(1))  # the endless step holds up no other sequence
        assert not any(call.done() for call in steps)
        steps[1].cancel()
        endless.cancel()
        await last.outcome()
        assert (await between.outcome(), await added(sequence)) == ([1, 3], [1, 3, 4])


async def test_a_close_lets_accepted_steps_finish_and_a_cancelled_one_stops_them(load, batching):
    async with await load(batching=batching) as model, calls() as start:
        sequence = await begun(model)
        async with hold(model):
            steps = [await start(sequence.predict, **step(x)) for x in (1, 2)]
            closing = await start(sequence.aclose)
            for refused in sequence.predict(**step(3)), sequence.state():
                with pytest.raises(errors.ClosedError, match="sequence is closed"):
                    await refused
            assert not closing.done()
        assert await closing.outcome() is None
        assert [set(await call.outcome()) for call in steps] == [{"y"}] * 2
        assert model.stats().sequences == 0 and not resident_tensors()

        sequence = await begun(model)
        steps = [await start(sequence.predict, **step(1, FOR_EVER)) for _ in range(2)]
        await until_stoppable()
        with anyio.move_on_after(0.01):
            await sequence.aclose()
        for call in steps:
            assert isinstance(error := await call.outcome(), errors.ClosedError) and "sequence" in str(error)
        await sequence.aclose()
        assert not resident_tensors()


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_closing_the_model_closes_its_sequences_on_every_version(load, batching, is_cancelled):
    model = await load(batching=batching)
    old = await begun(model)
    await model.reload()
    new = await begun(model)
    if is_cancelled:
        async with calls() as start:
            steps = [await start(sequence.predict, **step(1, FOR_EVER)) for sequence in (old, new)]
            await until_stoppable(2)
            with anyio.move_on_after(0.01):
                await model.aclose()
            assert [type(await call.outcome()) for call in steps] == [errors.ClosedError] * 2
    await model.aclose()
    assert not {"sequence", "session"} & aiotf.live_handles().keys()
    for sequence in old, new:
        with pytest.raises(errors.ClosedError):
            await sequence.predict(**step(1))
    with pytest.raises(errors.ClosedError, match=r"model at .* is closed"):
        model.sequence(STATE)


async def test_a_sequence_stays_on_its_version_which_is_freed_with_the_last(load, batching, folder):
    told = []
    async with await load(batching=batching, on_call=told.append) as model:
        first, second = model.sequence(STATE), model.sequence(STATE)
        with anyio.fail_after(60):
            await model.reload(folder / "doubled")
        async with model.sequence(STATE) as new:
            answers = [(await sequence.predict([2], signature="add"))["y"] for sequence in (first, new)]
            assert answers == [1, 2] and [info.path.name for info in told] == ["cases", "doubled"]
            assert (model.stats().sequences, model.stats().succeeded, aiotf.live_handles()["session"]) == (3, 2, 2)
        await first.aclose()
        assert (await second.predict([2], signature="add"))["y"] == 1
        await second.aclose()
        assert aiotf.live_handles()["session"] == 1


async def test_a_dropped_sequence_is_freed_and_an_open_one_is_a_leak_that_keeps_its_model(load, batching):
    async with await load(batching=batching) as model:
        with pytest.raises(AssertionError, match="1 sequence"), assert_no_leaks(timeout=0):
            sequence = await begun(model)
        await model.reload()
        with pytest.warns(ResourceWarning, match="sequence was never closed"):
            del sequence
            gc.collect()
        await until(lambda: aiotf.live_handles()["session"] == 1)
        assert model.stats().sequences == 0 and not resident_tensors()
    sequence = await begun(await load(batching=batching))
    gc.collect()
    await sequence.predict(**step(1))
    await sequence._model.aclose()


async def test_one_sequence_serves_several_loops_at_once(load, batching):
    async def count(first):
        for x in range(first, first + 10):
            await sequence.predict([x], signature="masked")

    async with await load(batching=batching) as model, await begun(model) as sequence:
        async with anyio.create_task_group() as group:
            for first, backend in (10, "asyncio"), (20, "trio"):
                group.start_soon(anyio.to_thread.run_sync, lambda f=first, b=backend: anyio.run(count, f, backend=b))
            await count(0)
        found = await added(sequence)
    assert sorted(found, key=lambda x: x // 10) == list(range(30))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("is_answered", [False, True])
async def test_a_step_whose_loop_was_closed_does_not_keep_its_turn(load, batching, is_answered):
    def leave_a_step_behind():
        loop = asyncio.new_event_loop()
        task = loop.create_task(sequence.predict(value, signature="masked"))
        task._log_destroy_pending = False
        loop.run_until_complete(asyncio.sleep(0))
        if is_answered:
            value.release.set()
            block_until(lambda: not model.stats().queued + model.stats().running)
        loop.close()

    value = HeldValue([1])
    async with await load(batching=batching) as model, await begun(model) as sequence:
        thread = threading.Thread(target=leave_a_step_behind)
        thread.start()
        thread.join()
        value.release.set()
        await sequence.predict([2], signature="masked", timeout=60)
        assert await added(sequence) == [2]


async def test_a_full_queue_refuses_a_step_and_loses_nothing(load, batching):
    async with aiotf.Executor(1, max_queue=0) as executor, await load(batching=batching, executor=executor) as model:
        sequence = await begun(model)
        async with calls() as start:
            async with hold(model):
                first = await start(sequence.predict, **step(1))
                with pytest.raises(errors.OverloadedError):
                    await sequence.predict(**step(2))
            await first.outcome()
            await sequence.predict(**step(2))
            assert await added(sequence) == [1, 2]
