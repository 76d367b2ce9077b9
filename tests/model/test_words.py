"""What a newcomer is told after the usual slips, and what printing a model's signatures shows."""

import asyncio
import inspect
from unittest import mock

import anyio
import pytest
import trio

import aiotf
from aiotf import errors
from tests.support import ROOT

DIGITS = ROOT / "examples" / "digits_model"
OPENERS = [aiotf.Model.load, aiotf.Model.from_graph, aiotf.Session.from_saved_model]


def open_tiny():
    graph = aiotf.Graph()
    x = graph.placeholder("float32", [None, 2], name="x")
    inputs = {"x": x, "scale": graph.placeholder("float32", name="scale")}
    return aiotf.Model.from_graph(graph, inputs=inputs, outputs={"y": x + 1}, defaults={"scale": 2})


@pytest.mark.anyio
@pytest.mark.parametrize("opener", OPENERS)
async def test_a_missing_await_is_named(opener):
    names = {"inputs": {}, "outputs": {}} if opener == aiotf.Model.from_graph else {}
    with pytest.raises(TypeError, match=f"`async with await {opener.__qualname__}"):
        async with opener(DIGITS, **names):
            pass


@pytest.mark.parametrize("opener", OPENERS)
def test_an_opener_is_still_a_coroutine_function(opener):
    assert inspect.iscoroutinefunction(opener)
    assert next(iter(inspect.signature(opener).parameters)) in ("path", "graph")
    assert "cancel" in inspect.getdoc(opener)
    with mock.patch.object(opener.__self__, opener.__name__) as patched:
        assert isinstance(patched, mock.AsyncMock)
    assert inspect.iscoroutinefunction(getattr(mock.create_autospec(opener.__self__), opener.__name__))


def test_whatever_takes_a_coroutine_still_takes_an_opening():
    async def in_tasks():
        opening = open_tiny()
        assert inspect.iscoroutine(opening) and asyncio.iscoroutine(opening) and inspect.isawaitable(opening)
        cancelled = asyncio.create_task(open_tiny())
        cancelled.cancel()
        assert "from_graph" in repr(cancelled)
        models = await asyncio.gather(asyncio.create_task(opening), asyncio.wait_for(open_tiny(), 60), open_tiny())
        assert cancelled.cancelled()
        return models

    async def in_a_group():
        with pytest.raises(Exception, match=r"TaskGroup|nursery") as raised:
            async with anyio.create_task_group() as group:
                group.start_soon(aiotf.Model.load, DIGITS / "absent")
        assert isinstance(raised.value.exceptions[0], errors.NotFoundError)

    for model in asyncio.run(open_tiny()), trio.run(aiotf.Model.load, DIGITS), *asyncio.run(in_tasks()):
        asyncio.run(model.aclose())
    for backend in "asyncio", "trio":
        anyio.run(in_a_group, backend=backend)


@pytest.mark.anyio
async def test_iterating_straight_over_map_is_refused_with_the_remedy():
    async with await open_tiny() as model:
        with pytest.raises(TypeError, match=r"`async with model\.map\(\.\.\.\) as results:`"):
            async for _ in model.map([[[1, 2]]]):
                pass


@pytest.mark.anyio
async def test_a_dict_for_config_is_refused_with_the_remedy():
    remedy = r"config=aiotf\.Config\(intra_op_threads=2\)"
    with pytest.raises(errors.InvalidArgumentError, match=remedy):
        await aiotf.Model.load(DIGITS, config={"intra_op_threads": 2})
    with pytest.raises(errors.InvalidArgumentError, match=remedy):
        aiotf.Session(aiotf.Graph(), config={"intra_op_threads": 2})
    with pytest.raises(errors.InvalidArgumentError, match=remedy):
        async with aiotf.EagerContext(config={"intra_op_threads": 2}):
            pass


@pytest.mark.anyio
async def test_signatures_print_as_a_list():
    async with await open_tiny() as model:
        assert (
            str(model.signatures).splitlines()
            == repr(model.signatures).splitlines()
            == [
                "serving_default",
                "  input  scale: float32 of any shape, default 2.0",
                "  input  x: float32 [any, 2]",
                "  output y: float32 [any, 2]",
            ]
        )
        assert repr(model.signatures["serving_default"]).endswith("-> {'y': float32 [any, 2]}>")
        with pytest.raises(TypeError, match="read-only"):
            model.signatures["other"] = None
        assert model.signatures.copy() == model.signatures | {} == dict(reversed(model.signatures.items()))
