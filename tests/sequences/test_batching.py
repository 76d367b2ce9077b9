"""Steps of different sequences in one batch."""

import dataclasses
import functools
import random
import re

import anyio
import numpy as np
import pytest

import aiotf
from aiotf import errors
from aiotf._core.job import unfinished_jobs
from aiotf._core.lock import LOCK
from aiotf._model.sequences import batcher, layout
from aiotf._model.sequences.runner import StepRunner
from aiotf.testing import hold
from tests.support import FOR_EVER, block_until, calls, until
from tests.support.sequences import PADDED, PLACE_BYTES, STATE, ByHand, assert_same, resident_tensors, together

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
CHUNKS_NOT_PADDED = "The signature 'chunks' .* without padding. The output 'next_history' has rows whose shape"


async def begun(model, *lengths):
    sequences = [model.sequence(STATE) for _ in lengths]
    for sequence, length in zip(sequences, lengths, strict=True):
        await sequence.predict([np.arange(length) % 7 + 1], signature="begin")
    return sequences


async def step_all(model, sequences, signature="masked"):
    outcomes = await together(model, [(sequence, [x + 1], signature) for x, sequence in enumerate(sequences)])
    assert all(isinstance(outcome, dict) for outcome in outcomes), outcomes


async def state_places():
    """How many places of history all tensors hold, once the sequences' chores are done."""
    await until(lambda: not unfinished_jobs())
    return sum(resident_tensors().values()) // PLACE_BYTES


@on_asyncio
@pytest.mark.parametrize(
    ("signature", "largest", "warning"),
    [
        ("decode", 4, None),
        ("unmasked", 2, "is batched without padding"),
        *(slow(name, 4, None) for name in ("masked", "chunks", "spanning", "smudged", "add_chunk")),
        *(slow(name, 2, "is batched without padding") for name in ("windowed", "prepending", "showing")),
        slow("mixing", 1, "runs unbatched"),
    ],
)
async def test_answers_and_states_are_those_of_running_alone(load, plain, caplog, signature, largest, warning):
    """`largest` is the size of the last batches. Two of the four sequences are equally long."""

    async def step(inputs, name):
        steps = [(sequence, own, name) for sequence, own in zip(sequences, inputs, strict=True)]
        for found, own, reference in zip(await together(model, steps), inputs, by_hand, strict=True):
            assert_same(found, await reference.predict(own, name))

    def inputs_for(x, length):
        if signature in ("chunks", "add_chunk"):
            return {"chunk": [[x] * (1 if signature == "chunks" else length % 3 + 1)]}
        return {"x": [x], **({"span": np.ones((1, length + 1))} if signature == "spanning" else {})}

    told, lengths = [], [2, 2, 3, 4] if signature == "windowed" else [5, 5, 2, 12]
    batching = aiotf.Batching(pad_values={**PADDED.pad_values, "span": 0})
    async with await load("odd", batching=batching, on_call=told.append) as model:
        sequences, by_hand = [model.sequence(STATE) for _ in lengths], [ByHand(plain) for _ in lengths]
        await step([{"chunk": [np.arange(length) + row]} for row, length in enumerate(lengths)], "begin")
        await step([{"chunk": [np.arange(4 * length) / 9]} for length in lengths], "encode")
        for turn in range(3 if signature == "windowed" else 6):
            await step([inputs_for(turn + row + 1, length + turn) for row, length in enumerate(lengths)], signature)
        assert max(1, *(info.batch_size for info in told[-4:])) == largest
        for sequence, reference in zip(sequences, by_hand, strict=True):
            assert_same(await sequence.state(), reference.kept)
    assert warning in caplog.messages[-1] if warning else not caplog.messages


@on_asyncio
async def test_new_tokens_that_only_look_like_a_mask_over_the_state_get_their_own_answers(load, plain, caplog):
    lengths = [2, 9]
    async with await load(batching=PADDED) as model:
        sequences, by_hand = await begun(model, *lengths), [ByHand(plain) for _ in lengths]
        chunks = [{"chunk": [np.arange(length) + 1]} for length in lengths]
        found = await together(model, [(*pair, "chunks") for pair in zip(sequences, chunks, strict=True)])
        for length, chunk, outputs, sequence, reference in zip(lengths, chunks, found, sequences, by_hand, strict=True):
            await reference.predict({"chunk": [np.arange(length) % 7 + 1]}, "begin")
            assert_same(outputs, await reference.predict(chunk, "chunks"))
            assert_same(await sequence.state(), reference.kept)
    assert re.match(CHUNKS_NOT_PADDED, *caplog.messages)


@on_asyncio
async def test_a_window_is_found_out_even_late_and_when_rows_are_assumed_independent(load, caplog):
    async with await load("odd", batching=dataclasses.replace(PADDED, assume_independent=True)) as model:
        batches = [await begun(model, 1, 2, 3 + turn % 2) for turn in range(5)]  # more than enough to be trusted
        for sequences in batches:
            await step_all(model, sequences, "windowed")
        assert not caplog.messages
        short, full = await begun(model, 3, 6)
        await step_all(model, [short, full], "windowed")
        assert (await short.state())["mask"].shape == (1, 4)


async def graph_model(build, shapes, **settings):
    graph = aiotf.Graph()
    inputs = {name: graph.placeholder("float32", shape) for name, shape in shapes.items()}
    return await aiotf.Model.from_graph(graph, inputs=inputs, outputs=build(graph, **inputs), **settings)


@on_asyncio
async def test_padding_that_matters_only_past_some_length_is_found_out_there(caplog):
    def build(graph, x, past):
        past = graph.op("ConcatV2", [past, x], 1)
        length = graph.op("Cast", graph.op("GatherV2", graph.op("Shape", past), 1, 0), DstT="float32")
        return {"y": graph.op("Sum", past, 1) * graph.op("Maximum", length - 15, 1.0), "next": past}

    shapes, batching = {"x": [None, 1], "past": [None, None]}, aiotf.Batching(pad_values={"past": 0})
    async with await graph_model(build, shapes, batching=batching) as model:
        short, long = (model.sequence({"past": "next"}) for _ in range(2))
        for _ in range(5):
            await long.predict([[1]])
        for turn in range(1, 15):
            outputs, _ = await together(model, [(short, [[1]], None), (long, [[1]], None)])
            assert outputs["y"] == turn
        assert model.stats().batch_sizes[2] == 12
    assert "without padding" in caplog.text and "assume_independent" not in caplog.text


@on_asyncio
async def test_joined_state_is_not_fed_to_an_input_that_is_shared(load):
    async with await load("odd", batching=aiotf.Batching(shared=["memory"], assume_independent=True)) as model:
        sequences = [model.sequence(STATE) for _ in range(2)]
        await together(model, [(sequence, [[1] * 8], "encode") for sequence in sequences])
        outcomes = await together(model, [(sequence, [1], "consulting") for sequence in sequences])
        assert [outputs["y"].tolist() for outputs in outcomes] == [[5]] * 2


@on_asyncio
@pytest.mark.slow
async def test_a_model_that_samples_is_padded_all_the_same(load, caplog):
    async with await load("odd", batching=PADDED) as model:
        sequences = await begun(model, 2, 9)
        await step_all(model, sequences, "sampling")
        assert model.stats().batch_sizes[2] == 1 and not caplog.messages


@on_asyncio
@pytest.mark.parametrize(
    ("batching", "lengths"),
    [
        (PADDED, (9, 20, 14)),
        (aiotf.Batching(), (9, 9, 9)),
        (dataclasses.replace(PADDED, allowed_sizes=[1, 4]), (9, 20, 14)),
    ],
)
async def test_state_stays_joined_for_as_long_as_the_same_sequences_step(load, monkeypatch, batching, lengths):
    joins, join = [], layout.StepLayout._join_tensor

    def counted_join(self, index, parts):
        joins.extend([len(parts)] * (parts[0].ndim == 3))
        return join(self, index, parts)

    monkeypatch.setattr(layout.StepLayout, "_join_tensor", counted_join)
    async with await load(batching=batching) as model:
        sequences = await begun(model, *lengths)
        for sequence in sequences:
            await sequence.predict([[1] * 8], signature="encode")
        for turn in range(6):
            await step_all(model, sequences[:: (-1) ** turn], "decode")  # in whatever order they come
        assert joins == [3, 3]  # the history, and the memory that is only read
        for _ in range(3):
            await step_all(model, sequences[:2], "decode")
        assert joins == [3, 3, 2, 2]


@on_asyncio
async def test_padding_does_not_pile_up_as_sequences_come_and_go(load):
    async with await load(batching=PADDED) as model:
        sequences = await begun(model, 10)
        for _ in range(15):
            sequences += await begun(model, 10)
            for _ in range(2):
                await step_all(model, sequences)
            await sequences.pop(0).aclose()
        sequences += await begun(model, 10)
        await step_all(model, sequences)
        assert await state_places() == 2 * 13


@on_asyncio
async def test_a_very_long_state_does_not_pad_the_short_ones(load, monkeypatch):
    monkeypatch.setattr(batcher, "_FREE_PADDING_BYTES", 0)
    async with await load(batching=PADDED) as model:
        sequences = await begun(model, 10, 12, 9, 500)
        await step_all(model, sequences)
        assert await state_places() == 3 * 13 + 501


@on_asyncio
@pytest.mark.parametrize("others", ["step", "close", "are cancelled"])
async def test_an_idle_sequence_does_not_keep_the_rows_of_the_others(load, others):
    async with await load(batching=PADDED) as model, calls() as start:
        idle, *rest = await begun(model, *[10] * 6)
        if others == "are cancelled":
            async with hold(model):
                steps = [await start(sequence.predict, [1], signature="masked") for sequence in (idle, *rest)]
            block_until(lambda: not model.stats().queued + model.stats().running)
            for call in steps[1:]:
                call.cancel()
            assert [await call.outcome() for call in steps][1:] == ["cancelled"] * 5
        else:
            await step_all(model, [idle, *rest])
        if others == "step":
            await step_all(model, rest)
        for sequence in rest if others == "close" else ():
            await sequence.aclose()
        assert await state_places() == 11 + 5 * {"step": 12, "close": 0, "are cancelled": 10}[others]
        assert (2 * (await idle.state())["history"][0, :, 0]).tolist() == [1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 1]


async def test_a_bad_or_endless_step_fails_alone(load):
    def step(x, turns=0):
        return {"x": [x], "turns": [turns]}

    async with await load(batching=PADDED) as model, calls() as start:
        sequences = await begun(model, 9, 12, 15)
        inputs = [step(1), step(np.nan), step("a")]
        outcomes = await together(model, [(*pair, "looping") for pair in zip(sequences, inputs, strict=True)])
        assert [type(outcome) for outcome in outcomes] == [dict, *[errors.InvalidArgumentError] * 2]
        async with hold(model):
            endless = await start(sequences[0].predict, step(1, FOR_EVER), signature="looping")
            quick = await start(sequences[1].predict, step(1), signature="looping")
        await until(lambda: model.stats().running == 2)
        endless.cancel()
        assert "y" in await quick.outcome()
        assert [(await sequence.state())["mask"].shape[1] for sequence in sequences] == [10, 13, 15]


async def test_a_batch_waits_for_those_who_are_due_back_and_for_no_other(load, monkeypatch):
    """With a grace of ten minutes, a wait that should not happen fails the test."""
    monkeypatch.setattr(StepRunner, "usual_seconds", lambda self: 600.0)
    monkeypatch.setattr(batcher, "_LONGEST_GRACE_SECONDS", 600.0)

    async def generate(sequence, pause):
        for _ in range(5):
            await anyio.sleep(pause)
            await sequence.predict([1], signature="masked", timeout=60)
        await sequence.aclose()

    async with await load(batching=PADDED) as model:
        sequences = [model.sequence(STATE) for _ in range(3)]
        await step_all(model, sequences)
        async with anyio.create_task_group() as group:
            for place, sequence in enumerate(sequences):
                group.start_soon(generate, sequence, 0.005 * place)
        assert model.stats().batch_sizes == {3: 6}

        prompt, slow = model.sequence(STATE), model.sequence(STATE)
        await step_all(model, [prompt, slow])
        slow._lifetime.answered_at -= 1000
        await step_all(model, [prompt, slow])
        await generate(prompt, 0)

    monkeypatch.setattr(batcher, "_LONGEST_GRACE_SECONDS", 0.02)
    async with await load(batching=PADDED) as model:
        prompt, idle = model.sequence(STATE), model.sequence(STATE)
        await step_all(model, [prompt, idle])
        await generate(prompt, 0)


@pytest.mark.parametrize("seed", [slow(0), slow(1), slow(2), 3])
async def test_random_lives_give_the_answers_of_running_alone(load, folder, seed, caplog, monkeypatch):
    """Sequences come and go, pause, fork, fail and are cancelled, while the model is reloaded."""

    async def live_a_life(choose):
        with LOCK:  # so that no reload switches between the two
            sequence, version = model.sequence(STATE), model.path.name
        rows, steps = choose.choice([1, 1, 1, 2]), []
        for name in ["begin", "encode", *choose.choices(["masked", "masked", "masked", "chunks", "decode"], k=14)]:
            values = np.array([[choose.random() for _ in range(choose.choice([1, 2, 9, 20]))]]).repeat(rows, 0)
            inputs = {"x": values[:, 0]} if name in ("masked", "decode") else {"chunk": values}
            mishap, state, outputs = choose.randrange(12), {}, None
            if mishap == 0:
                with pytest.raises(errors.InvalidArgumentError):
                    await sequence.predict({key: value * np.nan for key, value in inputs.items()}, signature=name)
            elif mishap == 1:
                await anyio.sleep(choose.random() / 100)
            elif mishap == 2 and version == "doubled":  # the last version, which a new sequence gets too
                async with sequence as old:
                    sequence, state = model.sequence(STATE), await old.state()
            with anyio.move_on_after(choose.random() / 300 if mishap in (3, 4, 5) else None):
                outputs = await sequence.predict({**state, **inputs}, signature=name)
            steps.append((inputs, name, await sequence.predict(inputs, signature=name) if outputs is None else outputs))
        async with sequence:
            lives.append((version, steps, await sequence.state()))

    async def live_lives(number):
        for life in range(3):
            await live_a_life(random.Random(f"{seed} {number} {life}"))
            if number == life == 0:
                await model.reload(folder / "doubled")

    lives = []
    monkeypatch.setattr(batcher, "_QUICK_SECONDS", 0.002 * (seed % 2))
    batching = dataclasses.replace(PADDED, max_size=[64, 5][seed // 2 % 2])
    async with await load(batching=batching) as model, anyio.create_task_group() as group:
        for number in range(8):
            group.start_soon(live_lives, number)
    assert max(model.stats().batch_sizes) > 2
    # Whether two chunks happen to look as if they span their states depends on which steps meet in a batch.
    assert [message for message in caplog.messages if not re.match(CHUNKS_NOT_PADDED, message)] == []
    for version in "cases", "doubled":
        async with await aiotf.Model.load(folder / version, diagnose=False) as plain:
            for _, steps, state in (life for life in lives if life[0] == version):
                by_hand = ByHand(plain)
                for inputs, name, outputs in steps:
                    assert_same(outputs, await by_hand.predict(inputs, name))
                assert_same(state, by_hand.kept)
