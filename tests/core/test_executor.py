import contextlib
import contextvars
import gc
import os
import threading

import anyio
import pytest

import aiotf
from aiotf import errors
from aiotf._platform.cpus import usable_cpus
from tests.support import calls, occupied, until

pytestmark = pytest.mark.anyio


async def test_runs_on_a_worker_in_the_callers_context(one_worker):
    variable = contextvars.ContextVar("variable")
    variable.set("mine")
    assert await one_worker.run(variable.get) == "mine"
    assert await one_worker.run(threading.get_ident) != threading.get_ident()
    assert await one_worker.run(divmod, 7, 2) == (3, 1)


async def test_an_error_reaches_the_caller_and_the_worker_lives(one_worker):
    with pytest.raises(ZeroDivisionError):
        await one_worker.run(divmod, 1, 0)
    with pytest.raises(RuntimeError):
        await one_worker.run(next, iter(()))
    assert await one_worker.run(abs, -1) == 1


async def test_jobs_run_in_order(one_worker):
    order = []
    async with calls() as start:
        async with occupied(one_worker):
            started = [await start(one_worker.run, order.append, index) for index in range(20)]
        await started[-1].outcome()
    assert order == list(range(20))


async def test_as_many_jobs_run_at_once_as_there_are_workers():
    barrier, ran = threading.Barrier(4), []
    async with aiotf.Executor(workers=3) as executor, calls() as start:
        for _ in range(3):
            await start(executor.run, barrier.wait)
        await until(lambda: barrier.n_waiting == 3)
        fourth = await start(executor.run, ran.append, True)
        assert not ran
        barrier.wait()
        await fourth.outcome()
    assert ran


async def test_a_backlog_of_quick_jobs_is_not_held_behind_blocked_ones(monkeypatch):
    monkeypatch.setattr("aiotf.executor._QUICK_SECONDS", 60)
    monkeypatch.setattr("aiotf.executor._SLOW_SECONDS", 0.05)
    release = threading.Event()
    async with aiotf.Executor(workers=usable_cpus() + 2) as executor, calls() as start:
        try:
            async with contextlib.AsyncExitStack() as stack:
                for _ in range(usable_cpus() + 2):
                    await stack.enter_async_context(occupied(executor))
                before = [await start(executor.run, abs, -index) for index in range(100)]
                for _ in range(usable_cpus() + 1):
                    await start(executor.run, release.wait)
                after = await start(executor.run, abs, -100)
            assert [await call.outcome() for call in (*before, after)] == list(range(101))
        finally:
            release.set()


async def test_an_answer_is_not_held_behind_the_job_that_follows_it(one_worker, monkeypatch):
    monkeypatch.setattr("aiotf._core.wakeup._LOOK_AGAIN_SECONDS", 0.1)
    second_may_end, third_may_end = threading.Event(), threading.Event()
    async with calls() as start:
        try:
            async with occupied(one_worker):
                first = await start(one_worker.run, abs, -1)
                second = await start(one_worker.run, second_may_end.wait)
                await start(one_worker.run, third_may_end.wait)
            await first.outcome()
            second_may_end.set()
            with anyio.fail_after(60):
                assert await second.outcome() is True
        finally:
            second_may_end.set()
            third_may_end.set()


@pytest.mark.parametrize("max_queue", [0, 2])
async def test_a_call_beyond_max_queue_is_refused(max_queue):
    async with aiotf.Executor(workers=1, max_queue=max_queue) as executor, calls() as start:
        async with occupied(executor):
            accepted = [await start(executor.run, abs, -index) for index in range(max_queue)]
            with pytest.raises(errors.OverloadedError, match=f"max_queue={max_queue}"):
                await executor.run(abs, 1)
        assert [await call.outcome() for call in accepted] == list(range(max_queue))
        assert await executor.run(abs, -5) == 5


async def test_a_cancelled_job_gives_its_place_in_the_queue_back():
    async with aiotf.Executor(workers=1, max_queue=1) as executor, calls() as start:
        async with occupied(executor):
            first = await start(executor.run, abs, 1)
            first.cancel()
            await first.outcome()
            second = await start(executor.run, abs, 2)
        assert await second.outcome() == 2


async def test_close_finishes_accepted_jobs_and_ends_the_threads():
    executor = aiotf.Executor(workers=1)
    worker = await executor.run(threading.current_thread)
    async with calls() as start:
        async with occupied(executor):
            accepted = await start(executor.run, abs, -1)
            closing = await start(executor.aclose)
            with pytest.raises(errors.ClosedError):
                await executor.run(abs, 1)
        assert await accepted.outcome() == 1
        assert await closing.outcome() is None
    assert not worker.is_alive()


async def test_a_dropped_executor_warns_and_ends_its_threads():
    executor = aiotf.Executor()
    worker = await executor.run(threading.current_thread)
    with pytest.warns(ResourceWarning, match="executor"):
        del executor
        gc.collect()
    await until(lambda: not worker.is_alive())


async def test_blocked_runs_do_not_starve_the_default_executor(session):
    blocked = usable_cpus() + 20
    async with calls() as start:
        dequeues = [await start(session.run, "dequeue:0") for _ in range(blocked)]
        with anyio.fail_after(60):
            for value in range(blocked):
                await session.run("enqueue", {"n:0": value})
        assert sorted([await call.outcome() for call in dequeues]) == list(range(blocked))


@pytest.mark.parametrize("settings", [{"workers": 0}, {"workers": 1.5}, {"workers": True}, {"max_queue": -1}])
def test_bad_settings_are_named(settings):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(settings))):
        aiotf.Executor(**settings)


@pytest.mark.parametrize("timeout", ["1", float("nan")])
async def test_a_bad_timeout_is_named(one_worker, timeout):
    with pytest.raises(errors.InvalidArgumentError, match="timeout"):
        await one_worker.run(abs, 1, timeout=timeout)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_cpu_count_follows_affinity_and_quota(tmp_path):
    allowed = os.sched_getaffinity(0)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert usable_cpus(tmp_path) == len(allowed)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cpus(tmp_path) == 1
    finally:
        os.sched_setaffinity(0, allowed)
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert usable_cpus(tmp_path) == 1
