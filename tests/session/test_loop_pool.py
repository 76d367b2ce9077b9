"""The pool in which a lone run's loops go side by side."""

import numpy as np
import pytest

import aiotf
from aiotf._session import loop_pool
from aiotf._session.step import ON_THIS_THREAD
from aiotf._session.tuner import Tuner
from tests.support import FOR_EVER, calls, occupied, until_in_tensorflow

pytestmark = pytest.mark.anyio


@pytest.fixture
def places(monkeypatch):
    """Makes the pool always win, and notes for each run that was offered it whether it ran there."""
    monkeypatch.setattr(Tuner, "next_trial_is_inline", lambda tuner: False)
    found, run = [], loop_pool.LoopPoolUser.run

    def noting(user, arrays, function):
        return run(user, arrays, lambda options: found.append(options is not ON_THIS_THREAD) or function(options))

    monkeypatch.setattr(loop_pool.LoopPoolUser, "run", noting)
    return found


async def two_loops(executor):
    graph = aiotf.Graph()
    count = graph.placeholder("int64", ())
    first, second = (graph.while_loop(lambda i: i < count, lambda i: i + 1, [np.int64(0)])[0] for _ in range(2))
    ends = {"inputs": {"count": count}, "outputs": {"y": first + second}}
    return await aiotf.Model.from_graph(graph, **ends, executor=executor, config=aiotf.Config(inter_op_threads=2))


async def test_only_a_lone_run_is_offered_the_pool(places):
    async with aiotf.Executor(workers=2) as executor, await two_loops(executor) as model:
        assert (await model.predict(5))["y"] == 10
        async with occupied(executor):
            assert (await model.predict(6))["y"] == 12
    assert places == [True]


async def test_loops_that_fill_the_pool_hold_up_no_other_run_and_still_stop(places):
    async with (
        aiotf.Executor(workers=1) as one,
        aiotf.Executor(workers=1) as other,
        await two_loops(one) as endless,
        await two_loops(other) as model,
        calls() as start,
    ):
        call = await start(endless.predict, FOR_EVER)
        await until_in_tensorflow()
        assert (await model.predict(3, timeout=60))["y"] == 6
        call.cancel()
        assert (await endless.predict(4, timeout=60))["y"] == 8
    assert places == [True, False, True]
