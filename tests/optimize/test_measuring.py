"""The choice between kernels, and between plans. Where a test needs a winner, the loser does many times the work."""

import numpy as np
import pytest

from aiotf._optimize import measuring, optimizer, trials
from aiotf._optimize.onednn import onednn_kernels_pay
from aiotf._optimize.passes import onednn_kernels
from aiotf._optimize.rules import rule
from tests.optimize.test_optimize import assert_alike, both, dense, normal
from tests.support import time_out_once
from tests.support.optimizing import is_optimized, ops_run_by
from tests.support.passes import ANY_IMAGE

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def timed(untimed, monkeypatch):
    monkeypatch.setattr(measuring, "SHARE_OF_LOAD", 1000)
    monkeypatch.setattr(measuring, "_MOST_ROUNDS", 3)


def slowed(draft, x):
    """The same tensor, some milliseconds later."""
    total = draft.add("Sum", draft.add("Reshape", x, [-1]), 0, keep_dims=True)
    waste = draft.add("Tile", total, [1_000_000])
    return draft.add("AddV2", x, draft.add("Mul", draft.add("Max", draft.add("Sin", waste), 0), 1e-30))


async def test_a_plan_that_is_slower_is_not_used(monkeypatch, log):
    @rule("Relu")
    def dawdle(draft, node):
        draft.replace(node.output, slowed(draft, draft.like(node, *node.inputs)))

    monkeypatch.setattr(optimizer, "FOLDING", [*optimizer.FOLDING, dawdle])
    async with both(dense) as (plain, model):
        assert not is_optimized(model)
        await assert_alike(plain, model, normal(2, 6))
    assert log()[0] == "INFO"
    assert "since it was no faster when optimized" in log()[1]
    assert "for 1 caller and 0." in log()[1]


async def test_a_plan_that_is_faster_is_used_and_its_gain_is_logged(log):
    def build(g, x):
        weights = g.ReadVariableOp(g.variable(normal(6, 30_000), "weights"), dtype="float32")
        for _ in range(30):
            weights = g.Sqrt(g.Square(weights) + 0.1)
        return g.MatMul(x, weights)

    async with both(build) as (plain, model):
        assert is_optimized(model)
        await assert_alike(plain, model, x := normal(2, 6))
        assert len({(await model.predict(x))["y"].tobytes() for _ in range(20)}) == 1
    assert "times the saved signature's speed for 1 caller and " in log()[1]


@pytest.mark.parametrize("loser", ["usual", "other"])
async def test_each_kind_of_layer_gets_its_faster_kernel(monkeypatch, log, loser):
    if not onednn_kernels_pay():
        pytest.skip("this machine does not run oneDNN's kernels")
    make_offer, time, timed = onednn_kernels._offer, trials._time, []

    def offer(draft, node):
        made = make_offer(draft, node)
        return made._replace(**{loser: slowed(draft, getattr(made, loser))})

    def note(job, runtime, tried):
        timed.extend(trial.shape for trial in tried)
        return time(job, runtime, tried)

    monkeypatch.setattr(onednn_kernels, "_offer", offer)
    monkeypatch.setattr(trials, "_time", note)
    monkeypatch.setattr(trials, "_LEAST_WORK_UNTRIED", 10**9)
    monkeypatch.setattr(optimizer, "measure", lambda *_: measuring.Gains())
    build = lambda g, x: g.dense(g.Mean(g.conv(g.conv(x)), [1, 2]))  # noqa: E731
    async with both(build, ANY_IMAGE, warmup=normal(2, 20, 30, 4)) as (_, model):
        assert "MatMul" in ops_run_by(model)  # which is too small to be worth a trial
    assert timed == [(2, 20, 30, 4)]
    assert f"with oneDNN for {2 * (loser == 'usual')} of 3 layers" in log()[1]


def test_measuring_gets_a_share_of_the_other_time(monkeypatch):
    class Loading:
        began = 100.0

    now = 110.0
    monkeypatch.setattr(measuring, "SHARE_OF_LOAD", 0.3)
    monkeypatch.setattr(measuring, "perf_counter", lambda: now)
    budget = measuring.Budget(Loading)
    with budget.spending():
        now = 112.0
        assert budget.left() == pytest.approx(1)
    now = 122.0
    assert budget.left() == pytest.approx(4)


async def test_a_load_that_times_out_while_it_measures_leaves_nothing(monkeypatch):
    """`no_leaks` finds any caller or session that is left."""
    monkeypatch.setattr(measuring, "_TURN_SECONDS", 1000)
    monkeypatch.setattr(measuring.Budget, "left", lambda _: np.inf)
    monkeypatch.setattr(measuring, "_FEWEST_ROUNDS", 1)
    alone, reached = measuring._turn_alone, []

    def skip_lone_turns(job, plan, feeds, runs):
        if isinstance(job, measuring._TimedCaller):
            reached.append(job)
            return alone(job, plan, feeds, runs)
        return alone(job, plan, feeds, runs if together else 1)

    def start_together(*arguments, turn=measuring._turn_together):
        together.append(True)
        return turn(*arguments)

    together = []
    monkeypatch.setattr(measuring, "_turn_alone", skip_lone_turns)
    monkeypatch.setattr(measuring, "_turn_together", start_together)

    async def load(timeout):
        together.clear()
        async with both(dense, timeout=timeout):
            pass

    await time_out_once(lambda: reached, load)
