"""The command line and the server get the answer that `predict` goes by."""

import pytest

import aiotf
from aiotf import errors
from aiotf._model.lookup import find_signature, require_open

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_the_default_is_the_one_that_predict_runs(awkward):
    async with await aiotf.Model.load(awkward / "hub") as model:
        assert list(model.signatures) == ["default", "other"]
        assert find_signature(model, None) == find_signature(model, "") == ("default", model.signatures["default"])
        assert find_signature(model, "other")[0] == "other"
        require_open(model)
    for ask in lambda: find_signature(model, None), lambda: require_open(model):
        with pytest.raises(errors.ClosedError):
            ask()


@pytest.mark.parametrize("name", ["second", "secnod", 7, ["second"], pytest.param("x" * 10_000, id="long")])
async def test_a_refusal_is_that_of_predict(awkward, name):
    async with await aiotf.Model.load(awkward / "cudnn_second") as model:
        with pytest.raises(errors.Error) as asked:
            find_signature(model, name)
        with pytest.raises(type(asked.value)) as called:
            await model.predict([1.0], signature=name)
    assert str(asked.value) == str(called.value)
    assert len(str(asked.value)) < 600
