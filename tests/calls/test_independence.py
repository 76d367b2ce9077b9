"""With the default checks, a batch changes no answer, and ordinary models are still batched."""

import contextlib

import numpy as np
import pytest

import aiotf
from aiotf import Batching, errors
from tests.support import SHARED_MODELS, needs_shared_models, run_tensorflow

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

NUMBERS = [[[1, 2, 3]], [[4, 1, 1]], [[2, 2, 5]]]
TEXTS = [["the cat"], ["the cat sat on the mat"], ["cat"]]
IDS = [[list(range(start, start + length))] for start, length in [(1, 3), (9, 7), (20, 5), (4, 8)]]
RECORDS = [[aiotf.encode_example({"x": [1.0] * count})] for count in (1, 3, 2)]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return run_tensorflow("batching", tmp_path_factory.mktemp("batching"))


@pytest.fixture
async def load(models, one_worker):
    async with contextlib.AsyncExitStack() as stack:

        async def load(name, *args, **kwargs):
            model = await aiotf.Model.load(models / name, executor=one_worker, batching=Batching(*args, **kwargs))
            return await stack.enter_async_context(model)

        yield load


@pytest.fixture
def check_against_lone_calls(together):
    async def check(model, inputs, signature=None):
        alone = [await model.predict(value, signature=signature) for value in inputs]
        for found, expected in zip(await together(model.predict, inputs, signature=signature), alone, strict=True):
            assert found.keys() == expected.keys()
            for name, array in expected.items():
                assert found[name].shape == array.shape
                if array.dtype == object:
                    np.testing.assert_array_equal(found[name], array)
                else:
                    np.testing.assert_allclose(found[name], array, atol=1e-5)

    return check


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("name", "signature", "inputs", "blamed"),
    [
        ("vectorizer", None, TEXTS, "The op RaggedTensorToTensor"),
        ("functions", "to_tensor", TEXTS, "The op RaggedTensorToTensor"),
        ("functions", "parse", RECORDS, "The op ParseExampleV2"),
        ("functions", "boolean_mask", [[[3, 4, 0]], [[0, 0, 0]], [[0, 5, 0]]], "The op Where"),
        ("functions", "cut_to_longest", NUMBERS, "The op Max"),
        ("functions", "until_all_are_done", NUMBERS, "The op Any"),
        ("functions", "centre", NUMBERS, "The op Mean"),
        ("functions", "running_total", [[[1, 2]]] * 3, "The op Cumsum"),
    ],
)
async def test_what_cannot_be_batched_runs_alone(
    load, check_against_lone_calls, caplog, name, signature, inputs, blamed
):
    model = await load(name)
    for _ in range(2):
        await check_against_lone_calls(model, inputs, signature)
    (line,) = warnings_in(caplog)
    assert f"'{signature or 'serving_default'}'" in line
    assert blamed in line
    assert "assume_independent" in line


@pytest.mark.parametrize(("signature", "name"), [("total", "total"), ("constant", "labels"), ("column_sum", "columns")])
async def test_an_output_without_the_batch_axis_is_never_sliced(
    load, exports, check_against_lone_calls, caplog, signature, name
):
    # Three calls of three columns: the last two outputs have as many elements as the batch has rows.
    await check_against_lone_calls(await load(exports / "toolbox"), [[[1, 2, 3]]] * 3, signature)
    (line,) = warnings_in(caplog)
    assert f"output '{name}'" in line


@pytest.mark.parametrize("signature", ["centre", "running_total"])
@pytest.mark.parametrize(
    ("settings", "rows"),
    [({"max_size": 4}, 8), ({"max_size": 1}, 2), ({"allowed_sizes": [4, 8]}, 5), ({"allowed_sizes": [4]}, 3)],
)
async def test_nor_does_splitting_or_filling_one_call_change_its_answer(load, settings, rows, signature):
    x = np.arange(4 * rows).reshape(rows, 4) ** 2
    y = (await (await load("functions", **settings)).predict(x, signature=signature))["y"]
    np.testing.assert_allclose(y, x - x.mean(0) if signature == "centre" else x.cumsum(0), atol=1e-4)


async def test_batches_of_equal_lengths_do_not_prove_that_padding_is_ignored(load, check_against_lone_calls, caplog):
    model = await load("functions", pad_values={"x": 0})
    for value in range(6):
        await check_against_lone_calls(model, [[[value, 1]], [[2, 3]]], "row_mean")
    assert not warnings_in(caplog)
    await check_against_lone_calls(model, [[[1, 1]], [[2, 3, 4]]], "row_mean")
    assert "depends on the padding" in warnings_in(caplog)[0]


@pytest.mark.parametrize("name", ["conv", "lstm", "attention", "tf1_recurrence"])
async def test_ordinary_models_are_batched(load, check_against_lone_calls, caplog, name):
    model, random = await load(name, pad_values={"x": 0}), np.random.default_rng(0)
    for round_ in range(5):
        inputs = random.random((4, 1, 8, 8, 3)) if name == "conv" else [np.add(ids, round_) for ids in IDS]
        await check_against_lone_calls(model, inputs)
    assert (model.stats().batch_sizes[4], warnings_in(caplog)) == (5, [])


async def test_an_output_may_keep_the_padding(load, together):
    model = await load("functions", pad_values={"x": -1})
    short, long = await together(model.predict, [[[1]], [[2, 3]]], signature="row_by_row")
    assert (short["y"].tolist(), long["y"].tolist()) == ([[2, -2]], [[4, 6]])


@pytest.mark.parametrize(("name", "signature"), [("dropout", None), ("functions", "noise"), ("functions", "sample")])
async def test_random_models_are_batched(load, together, caplog, name, signature):
    model, random = await load(name), np.random.default_rng(0)
    for _ in range(5):
        await together(model.predict, random.random((4, 1, 16)), signature=signature)
    assert (model.stats().batch_sizes, warnings_in(caplog)) == ({4: 5}, [])


async def test_noise_does_not_hide_that_rows_mix(load, together):
    for result in await together((await load("functions")).predict, NUMBERS, signature="noisy_centre"):
        np.testing.assert_allclose(result["y"], 0, atol=0.1)


@pytest.mark.parametrize("settings", [{}, {"assume_independent": True}, {"allowed_sizes": [8]}])
async def test_a_call_that_writes_state_runs_once_and_whole(load, settings):
    model = await load("functions", 8, **settings)
    assert (await model.predict(np.ones((32, 1)), signature="train"))["y"].tolist() == [[33]] * 32
    assert (await model.predict(np.ones((3, 1)), signature="train"))["y"].tolist() == [[36]] * 3


async def test_calls_that_write_state_are_not_joined(load, together, caplog):
    results = await together((await load("functions")).predict, [[[1]], [[2]], [[3]]], signature="train")
    assert [result["y"].item() for result in results] == [2, 5, 9]
    assert "The op AssignAddVariableOp" in warnings_in(caplog)[0]


async def test_assume_independent_skips_the_checks_but_not_the_count_of_rows(load, together):
    model = await load("functions", assume_independent=True)
    results = await together(model.predict, [[[1]], [[3]]], signature="centre")
    assert [result["y"].item() for result in results] == [-1, 1]
    results = await together(model.predict, [[[3, 4]], [[5, 6]]], signature="boolean_mask")
    assert [result["y"].tolist() for result in results] == [[3, 4], [5, 6]]


async def test_inputs_that_fail_only_when_joined(one_worker, together, caplog):
    graph = aiotf.Graph()
    x = graph.placeholder("float32", [None])
    y = x * graph.op("Reshape", x, [])  # fails unless there is one row
    settings = {"inputs": {"x": x}, "outputs": {"y": y}, "executor": one_worker, "batching": Batching()}
    async with await aiotf.Model.from_graph(graph, **settings) as model:
        for _ in range(2):
            assert [result["y"].item() for result in await together(model.predict, [[1], [2]])] == [1, 4]
        assert model.stats().batch_sizes[2] == 1
    assert "succeed apart" in warnings_in(caplog)[0]


@needs_shared_models
async def test_an_old_export_of_a_text_model(load, check_against_lone_calls):
    sources = [["def main():\n    print('hello')\n"], ["SELECT * FROM t WHERE a = 1;"], ["x"]]
    await check_against_lone_calls(await load(SHARED_MODELS / "guesslang"), sources)


async def test_can_batch_needs_no_batching(models):
    async with await aiotf.Model.load(models / "functions") as model:
        rows = np.concatenate(NUMBERS)
        expected = {"row_mean": True, "noise": True, "centre": False, "boolean_mask": False, "train": False}
        assert {name: await model.can_batch(rows, signature=name) for name in expected} == expected
        assert (await model.predict([[1]], signature="train"))["y"] == 2  # the question has trained nothing
        with pytest.raises(errors.InvalidArgumentError, match="no signature 'nope'"):
            await model.can_batch(rows, signature="nope")
