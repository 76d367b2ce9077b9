"""The serial copy of an optimized signature. No test depends on which of the two is really faster."""

import contextlib

import numpy as np
import pytest

import aiotf
from aiotf._core.job import unfinished_jobs
from aiotf._optimize import measuring, optimizer, threads
from aiotf._optimize.onednn import onednn_is_on, onednn_kernels_pay
from aiotf._platform.cpus import usable_cpus
from aiotf._platform.library import global_pool_switch
from aiotf._session.serial_copy import SERIAL_COPY, CopyingJob, can_copy
from aiotf._stopping.flag import STOP
from aiotf._values import protos
from aiotf.native import live_handles, load
from aiotf.testing import assert_no_leaks
from tests.optimize.test_optimize import assert_alike, both, normal
from tests.stopping.test_models import cancel_in_tensorflow
from tests.stopping.test_models import outcomes as outcomes
from tests.support import occupied, until
from tests.support.passes import ANY_IMAGE, Builder
from tests.support.sequences import resident_tensors

pytestmark = pytest.mark.anyio
SAMPLE, LARGER = normal(1, 8, 8, 4), normal(3, 8, 8, 4)


@pytest.fixture(autouse=True)
def any_model_counts(untimed, monkeypatch):
    if usable_cpus() == 1 or not can_copy():
        pytest.skip("this machine makes no serial copy")
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    monkeypatch.setattr(threads, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(threads, "_BUSY_CALLS", 2)


@pytest.fixture
def copy_wins(monkeypatch):
    if not onednn_kernels_pay():
        pytest.skip("only a model with oneDNN's kernels is copied at load")
    monkeypatch.setattr(threads, "_LEAST_WORK", 0)
    monkeypatch.setattr(measuring, "SHARE_OF_LOAD", 1000)
    monkeypatch.setattr(optimizer, "is_faster", lambda *_: True)
    monkeypatch.setattr(optimizer, "measure", lambda *_: measuring.Gains())


def network(g, x):
    weights = g.ReadVariableOp(g.variable(normal(3, 3, 4, 256), "weights"), dtype="float32")
    return g.Mean(g.Relu(g.norm(g.conv(x, weights=weights))), [1, 2])


async def answer_or_error(model, x):
    """Where oneDNN is on, even the plain network fails on an empty image."""
    try:
        return (await model.predict(x))["y"]
    except aiotf.Error as error:
        assert onednn_is_on() and not x.size
        return str(error)


def chooser_of(model):
    return model._lifetime.current.endpoint(None).plan.threads


def note_runs(plan):
    runs, run = [], plan.run
    plan.run = lambda job, arrays, **named: runs.append(len(arrays[0])) or run(job, arrays, **named)
    return runs


@contextlib.asynccontextmanager
async def busy(executor):
    """With the next call, there is a job for each CPU."""
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(usable_cpus() - 1):
            await stack.enter_async_context(occupied(executor))
        yield


@pytest.fixture
async def executor():
    async with aiotf.Executor() as executor:
        yield executor


async def test_a_copy_that_wins_takes_calls_up_to_the_samples_size(copy_wins, log):
    async with both(network, ANY_IMAGE, warmup=SAMPLE) as (plain, model):
        runs = note_runs(chooser_of(model).copy)
        for x in SAMPLE, LARGER, SAMPLE[:, :3]:
            await assert_alike(plain, model, x)
        assert runs == [1, 1]
        for x in SAMPLE * np.nan, SAMPLE[:, :0]:
            np.testing.assert_array_equal(await answer_or_error(model, x), await answer_or_error(plain, x))
    assert "with each op on one thread" in log()[1]


async def test_a_sequence_steps_on_the_copy_with_its_state_left_in_tensors(copy_wins):
    def recurrent(g, x):
        return g.Tanh(g.conv(x, weights=g.const(normal(3, 3, 4, 4) / 6)))

    x = normal(1, 64, 64, 4)
    async with both(recurrent, ANY_IMAGE, warmup=x) as (plain, model), model.sequence({"x": "y"}) as sequence:
        runs = note_runs(chooser_of(model).copy)
        await sequence.predict({"x": x})
        await sequence.predict()
        assert runs == [1, 1] and list(resident_tensors().values()) == [x.nbytes]
        expected = await plain.predict((await plain.predict(x))["y"])
        np.testing.assert_allclose((await sequence.state())["x"], expected["y"], atol=1e-4)


async def test_a_copy_that_loses_is_not_used_by_a_lone_caller(copy_wins, monkeypatch, log):
    monkeypatch.setattr(optimizer, "is_faster", lambda *_: False)
    async with both(network, ANY_IMAGE, warmup=SAMPLE) as (plain, model):
        runs = note_runs(chooser_of(model).copy)
        await assert_alike(plain, model, SAMPLE)
    assert not runs and "one thread" not in log()[1]


async def test_the_copy_has_a_pool_of_one_thread_and_leaves_later_sessions_the_usual_one(copy_wins):
    async with both(network, ANY_IMAGE, warmup=SAMPLE) as (_, model):
        assert chooser_of(model).copy.runtime._config.intra_op_parallelism_threads == 1
        assert global_pool_switch(load()).value


@pytest.mark.parametrize("agrees", [True, False])
async def test_busy_cpus_get_a_copy_that_is_used_only_if_it_gives_the_same_bits(executor, agrees):
    async with both(network, ANY_IMAGE, executor=executor) as (_, model):
        chooser = chooser_of(model)
        alone = [(await model.predict(SAMPLE))["y"] for _ in range(3)]
        assert chooser.copy is None and not unfinished_jobs()
        async with busy(executor):
            for _ in range(2):
                await model.predict(SAMPLE)
            await until(lambda: chooser.copy is not None)
            chooser.copy.run = lambda job, arrays, **named: [alone[0] if agrees else np.nextafter(alone[0], 1e9)]
            runs = note_runs(chooser.copy)
            await model.predict(SAMPLE * 0)  # which cannot show the order of a sum
            assert not runs
            for _ in range(3):
                assert (await model.predict(SAMPLE))["y"].tobytes() == alone[0].tobytes()
        await model.predict(SAMPLE)
        assert len(runs) == (3 if agrees else 1)


async def test_a_run_of_the_copy_stops(copy_wins, outcomes):
    def chain(g, x):
        for _ in range(60):
            x = g.Tanh(g.conv(x, weights=g.const(normal(5, 5, 4, 4) / 20)))
        return x

    async with both(chain, ANY_IMAGE, warmup=SAMPLE) as (_, model):
        chooser_of(model).most_elements = 10**9
        runs = note_runs(chooser_of(model).copy)
        await cancel_in_tensorflow(model.predict, np.ones((1, 1000, 1000, 4), np.float32))
    assert runs and str(STOP) in outcomes[-1]


async def test_a_copy_of_a_model_that_outlives_a_test_is_no_leak_and_goes_with_it(executor):
    async with both(network, ANY_IMAGE, executor=executor) as (_, model):
        with assert_no_leaks(timeout=0.001):
            async with busy(executor):
                for _ in range(2):
                    await model.predict(SAMPLE)
            await until(lambda: all(isinstance(job, CopyingJob) for job in unfinished_jobs()))
        assert chooser_of(model).copy is not None and live_handles()[SERIAL_COPY] == 1
    assert SERIAL_COPY not in live_handles()


async def test_closing_while_the_copy_is_made_leaves_nothing(executor):
    async with both(network, ANY_IMAGE, executor=executor) as (_, model), busy(executor):
        for _ in range(2):
            await model.predict(SAMPLE)
        await model.aclose()
        assert SERIAL_COPY not in live_handles()


def with_a_table(g, x):
    table = g.variable(normal(9, 256), "table")
    return network(g, x) + g.ResourceGather(table, g.const([3], "int32"), dtype="float32")


NEVER_COPIED = {
    "a shared variable": (with_a_table, {}),
    "a size that depends on values": (lambda g, x: network(g, g.Gather(x, g.Max(g.Where(x > 0.0), 1) * 0)), {}),
    "a branch": (lambda g, x: network(g, g.graph.cond(g.Size(x) > 9, lambda: x, lambda: -x)), {}),
    "large constants": (lambda g, x: network(g, x) + g.Gather(g.w(2000, 256), g.Size(x) // 10**6), {}),
    "one thread already": (network, {"config": aiotf.Config(intra_op_threads=1)}),
    "a timeout of its session's": (network, {"config": protos.ConfigProto(operation_timeout_in_ms=60_000)}),
}


@pytest.mark.parametrize("name", NEVER_COPIED)
async def test_what_is_never_copied(name):
    build, settings = NEVER_COPIED[name]
    async with both(build, ANY_IMAGE, warmup=SAMPLE, **settings) as (_, model):
        assert chooser_of(model) is None


async def test_a_signature_that_takes_integers_is_never_copied():
    """An integer may be a length, and then the shapes of the inputs do not settle the work."""
    g = Builder()
    x = g.graph.placeholder("int32", ANY_IMAGE)
    ends = {"inputs": {"x": x}, "outputs": {"y": network(g, g.Cast(x, DstT="float32"))}, "init": g.initializers}
    async with await aiotf.Model.from_graph(g.graph, **ends, optimize=True) as model:
        assert chooser_of(model) is None
