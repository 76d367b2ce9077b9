import asyncio

import pytest

import aiotf
from tests.support import run_tensorflow


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The models that tests/oracles/sequences.py makes."""
    return run_tensorflow("sequences", tmp_path_factory.mktemp("sequences"))


@pytest.fixture
def load(folder):
    """Loads the model with the usual signatures or, which takes longer, the one with the "odd" ones too."""
    return lambda name="cases", **settings: aiotf.Model.load(folder / name, diagnose=False, **settings)


@pytest.fixture(scope="module")
def plain(folder):
    """The "odd" model without batching, whose answers are the right ones."""
    model = asyncio.run(aiotf.Model.load(folder / "odd", diagnose=False))
    yield model
    asyncio.run(model.aclose())
