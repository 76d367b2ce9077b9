"""What type checkers make of the public calls. mypy checks this file in `make lint`; nothing runs it."""

from typing import Any

import numpy as np
from typing_extensions import assert_type

import aiotf
from aiotf.serving import ModelConfig, create_app

Array = np.ndarray[Any, np.dtype[Any]]


async def results_of_a_model(model: aiotf.Model, flag: bool) -> None:
    assert_type(await model.predict([1]), dict[str, Array])
    assert_type(model.stats().run_time, aiotf.Timing)
    async with model.map([[1]]) as results:
        assert_type(await anext(results), dict[str, Array])
    async with model.map([[1]], return_exceptions=True) as outcomes:
        assert_type(await anext(outcomes), dict[str, Array] | Exception)
    async with model.map([[1]], return_exceptions=flag) as outcomes:
        assert_type(await anext(outcomes), dict[str, Array] | Exception)


async def results_of_a_session(session: aiotf.Session, x: aiotf.Output, step: aiotf.Operation) -> None:
    variable = assert_type(session.graph.variable(1.0), aiotf.Variable)
    assert_type(await session.run(x, {x: 1}, timeout=1), Array)
    assert_type(await session.run(variable), Array)
    assert_type(await session.run(step), None)
    assert_type(await session.run("x:0"), Array | Any)
    assert_type(await session.run([x, variable]), list[Array | Any])
    assert_type(await session.run({"x": x, "y": "y:0"}), dict[str, Array | Any])
    assert_type(await session.run([x, step]), Any)
    assert_type(await session.run({"nested": (x, [step])}), Any)


async def results_of_a_callable(session: aiotf.Session, x: aiotf.Output, step: aiotf.Operation) -> None:
    function = assert_type(session.make_callable(x, [x]), aiotf.SessionCallable[Array])
    assert_type(await function(1, timeout=1), Array)
    assert_type(await session.make_callable(step)(), None)
    assert_type(await session.make_callable("x:0")(), Array | Any)
    assert_type(await session.make_callable(["x:0", "y:0"])(), list[Array | Any])
    assert_type(await session.make_callable({0: x})(), dict[int, Array | Any])
    assert_type(await session.make_callable((x, step))(), Any)


def settings_of_a_server() -> None:
    """Strict mypy reports an `ignore` that has no error to ignore, so each line with one must fail."""
    create_app({"m": ModelConfig("path", timeout=None, tags=["serve"])}, batching=aiotf.Batching(8), optimize=True)
    create_app({"m": "path"}, batchng=None)  # type: ignore[call-arg]
    create_app({"m": "path"}, precision="float16")  # type: ignore[arg-type]
    ModelConfig("path", max_pendng=1)  # type: ignore[call-arg]
