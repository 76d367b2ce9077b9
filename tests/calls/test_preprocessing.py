"""Exported preprocessing is proven where it keeps rows apart, and refused where it does not."""

import logging

import numpy as np
import pytest

import aiotf
from tests.support import run_tensorflow

pytestmark = [pytest.mark.slow, pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

IDS = [[[1, 1, 19]], [[0, 2, 3]], [[7, 7, 7]]]
TAGS = [[["the", "cat"]], [["on", "on"]], [["sat", "the"]]]
TEXTS = [["the cat"], ["the cat sat on the mat " * 50], [""]]
FEATURES = [{"words": ["cat"], "size": 1.5}, {"words": ["the", "dog", "on", "on"], "size": 9.0}, {}]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return run_tensorflow("preprocessing", tmp_path_factory.mktemp("preprocessing"))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("categories", IDS),
        ("cross", IDS),
        ("multi_hot", TAGS),
        ("no_oov", TAGS),
        ("fixed_length", TEXTS),
        ("word_counts", TEXTS),
        ("columns", [[aiotf.encode_example(features)] for features in FEATURES]),
    ],
)
async def test_values_that_end_in_a_fixed_width_are_proven(models, one_worker, together, caplog, name, inputs):
    caplog.set_level(logging.INFO, "aiotf")
    async with await aiotf.Model.load(models / name, executor=one_worker, batching=aiotf.Batching()) as model:
        alone = [await model.predict(value) for value in inputs]
        np.testing.assert_equal(await together(model.predict, inputs), alone)
        assert model.stats().batch_sizes[3] == 1
    assert "batched" not in caplog.text


async def test_a_fixed_width_after_ragged_ops_that_cannot_be_followed_is_left_to_a_sample(models):
    async with await aiotf.Model.load(models / "letter_pairs") as model:
        assert await model.can_batch(["the cat", "", "on"])


@pytest.mark.parametrize("name", ["spectrogram", "tf1_scaling"])
async def test_a_maximum_over_the_batch_is_refused_though_usual_rows_hide_it(models, caplog, name):
    async with await aiotf.Model.load(models / name) as model:
        assert not await model.can_batch(np.random.default_rng(0).uniform(2, 3, (4, 256)))
    assert "The op Max" in caplog.text


@pytest.mark.parametrize("name", ["flip", "lstm"])
async def test_a_random_layer_keeps_no_model_cold_or_plain(models, caplog, name):
    caplog.set_level(logging.INFO, "aiotf")
    async with await aiotf.Model.load(models / name, optimize=True, warmup="auto"):
        assert "Warmed up" in caplog.text
        assert "writes state" not in caplog.text
