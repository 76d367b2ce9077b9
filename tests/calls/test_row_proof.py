"""Following the rows through a graph finds mixes that usual batches hide, and proves the rest."""

import logging

import numpy as np
import pytest

import aiotf
from aiotf import Batching
from tests.support.row_programs import MIXING, RARE, count_of, op, program, spikes

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
def serve(one_worker, caplog):
    caplog.set_level(logging.INFO, "aiotf")

    def serve(x, y, **settings):
        ends = {"inputs": {"x": x}, "outputs": {"y": y}}
        return aiotf.Model.from_graph(
            x.graph, **ends, executor=one_worker, batching=Batching(), warmup=None, **settings
        )

    return serve


def verdicts(caplog):
    return [line for line in caplog.messages if "batched" in line]


@pytest.mark.parametrize(
    "seed", [*range(2 * len(MIXING)), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(100, 200))]
)
async def test_a_generated_program_is_proven_unless_it_has_a_mix(serve, together, caplog, seed):
    _, x, y, mixes = program(seed)
    rows = np.random.default_rng(seed).normal(size=(4, 1, 4)).astype(np.float32)
    async with await serve(x, y) as model:
        assert await model.can_batch(rows[:, 0]) != mixes
        rows[0, 0, 1] = rows[2, 0, 3] = RARE
        alone = [(await model.predict(row))["y"] for row in rows]
        joined = [result["y"] for result in await together(model.predict, rows)]
        np.testing.assert_allclose(joined, alone, rtol=1e-4, atol=1e-4)
        assert (4 in model.stats().batch_sizes) != mixes
        # The generator's claim is checked too: one run of all the rows shows the mix, if there is one.
        as_one = (await model.predict(rows[:, 0]))["y"]
        assert np.allclose(as_one, np.concatenate(alone), rtol=1e-5, atol=1e-5) != mixes
    assert [line for line in verdicts(caplog) if not (mixes and "runs unbatched. The op " in line)] == []


def unfollowed(x):
    """The same rows, through an op that the proof has no rule for."""
    return op("Bitcast", op("Bitcast", x, type="int32"), type="float32")


async def test_where_the_proof_cannot_tell_a_sample_decides_and_the_log_says_so(serve, together, caplog):
    x = aiotf.Graph().placeholder("float32", [None, 4])
    async with await serve(x, unfollowed(x)) as model:
        for _ in range(2):
            await together(model.predict, np.eye(4)[:, None])
        assert model.stats().batch_sizes == {4: 2}
    (record,) = [record for record in caplog.records if "batched" in record.getMessage()]
    assert record.levelname == "INFO"
    assert all(word in record.getMessage() for word in ("sample", "op Bitcast", "assume_independent"))


async def test_a_mix_is_found_even_after_an_op_that_the_proof_cannot_follow(serve, caplog):
    x = aiotf.Graph().placeholder("float32", [None, 4])
    async with await serve(x, x + op("Max", spikes(unfollowed(x)), 0, name="loudest")) as model:
        assert not await model.can_batch(np.eye(4))
    assert "The op Max 'loudest' joins different rows" in verdicts(caplog)[0]


async def test_batches_of_equal_rows_are_no_sample_of_how_rows_mix(serve, together, caplog):
    x = aiotf.Graph().placeholder("float32", [None, 4])
    backwards = op("Bitcast", count_of(x) - 1 - op("Range", 0, count_of(x), 1), type="int32")
    async with await serve(x, op("GatherV2", x, backwards, 0)) as model:
        for value in range(6):
            await together(model.predict, np.full((3, 1, 4), value))
        assert model.stats().batch_sizes == {3: 6}
        rows = np.eye(4)[:, None]
        np.testing.assert_array_equal([result["y"] for result in await together(model.predict, rows)], rows)
    assert "The output 'y' depends on the other rows" in verdicts(caplog)[-1]


async def test_a_loop_that_leaves_finished_rows_as_they_are_is_batched(serve, together):
    x = aiotf.Graph().placeholder("float32", [None, 4])
    (y,) = x.graph.while_loop(lambda y: op("Any", y > 1.0, [0, 1]), lambda y: op("SelectV2", y > 1.0, y * 0.5, y), [x])
    async with await serve(x, y) as model:
        results = await together(model.predict, [[[1] * 4], [[64] * 4]])
        assert ([result["y"][0, 0] for result in results], model.stats().batch_sizes) == ([1, 1], {2: 1})


async def test_a_refusal_names_the_users_op_in_an_optimized_model(serve, caplog):
    x = aiotf.Graph().placeholder("float32", [None, 4])
    weights = x.graph.constant(np.eye(4, dtype=np.float32))
    y = x @ (weights * 2.0)
    async with await serve(x, y - op("Mean", y, 0, name="centre"), optimize=True) as model:
        assert not await model.can_batch(np.eye(4))
    assert "The op Mean 'centre' joins" in verdicts(caplog)[0]


@pytest.mark.parametrize("output", ["ids", "prices"])
async def test_near_ties_in_a_ranking_do_not_end_batching(serve, together, caplog, output):
    """Each item has a twin that is one rounding away, and a lone row is rounded differently from a batch's."""
    random = np.random.default_rng(0)
    items = random.normal(size=(64, 400)).astype(np.float32)
    items[:, :4] = np.nextafter(items[:, 4:8], np.float32(random.normal(size=(64, 4))))
    x = aiotf.Graph().placeholder("float32", [None, 64])
    ids = op("TopKV2", x @ items, 400)[1]
    y = ids if output == "ids" else op("GatherV2", x.graph.constant(random.random(400)), ids, 0)
    async with await serve(x, y) as model:
        for _ in range(130):  # past the first spot check
            await together(model.predict, random.normal(size=(2, 1, 64)))
        assert (model.stats().batch_sizes, verdicts(caplog)) == ({2: 130}, [])
