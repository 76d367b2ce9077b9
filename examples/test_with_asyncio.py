"""Integration tests with pytest-asyncio. Each test has a loop of its own, and all share one model."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

import aiotf
from aiotf.testing import assert_no_leaks

HERE = Path(__file__).parent
pytestmark = pytest.mark.asyncio


@pytest.fixture(scope="module")
def model():
    # A model belongs to no loop, so it may be loaded on one and closed on another.
    loaded = asyncio.run(aiotf.Model.load(HERE / "digits_model"))
    yield loaded
    asyncio.run(loaded.aclose())


@pytest.fixture(autouse=True)
def no_leaks(model):
    with assert_no_leaks():
        yield


async def test_concurrent_calls_are_accurate(model):
    with np.load(HERE / "digits.npz") as data:
        pixels, labels = data["pixels"], data["labels"]
    results = await asyncio.gather(*(model.predict(image[None]) for image in pixels))
    assert np.mean(np.concatenate([outputs["digit"] for outputs in results]) == labels) > 0.95


async def test_a_cancelled_call_leaves_the_model_usable(model):
    call = asyncio.create_task(model.predict(np.zeros((1000, 64))))
    await asyncio.sleep(0)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert (await model.predict(np.zeros((1, 64))))["probabilities"].sum() == pytest.approx(1, abs=1e-5)
