"""Integration tests on trio, through anyio's pytest plugin. Each test has a run of its own, and all share one model."""

from pathlib import Path

import numpy as np
import pytest
import trio

import aiotf
from aiotf.testing import assert_no_leaks

MODEL = Path(__file__).parent / "digits_model"
pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["trio"])]


@pytest.fixture(scope="module")
def model():
    with assert_no_leaks():
        loaded = trio.run(aiotf.Model.load, MODEL)
        yield loaded
        trio.run(loaded.aclose)


async def test_a_wrong_shape_is_refused(model):
    with pytest.raises(aiotf.errors.InvalidArgumentError, match=r"'pixels' has shape \[8, 8\]"):
        await model.predict(np.zeros((8, 8)))


async def test_a_cancelled_call_leaves_nothing_behind(model):
    with assert_no_leaks():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(model.predict, np.zeros((1000, 64)))
            await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
    assert (await model.predict(np.zeros((3, 64))))["digit"].shape == (3,)
