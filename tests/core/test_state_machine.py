"""Random, seeded sequences of run, cancel, close and collect, checked against what the contract allows."""

import asyncio
import contextlib
import gc
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import aiotf
from aiotf import errors
from aiotf.testing import assert_no_leaks
from tests.support import FOR_EVER
from tests.support.eager import count_in_stream, fail_in_stream, sum_eagerly

PICK = st.integers(0, 100)


@dataclass
class Run:
    task: asyncio.Task
    owner: int
    expected: object  # None for a run that never ends
    may_be_refused: bool
    cancelled: bool = False


class Machine(RuleBasedStateMachine):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph
        self.loop = asyncio.new_event_loop()
        self.leak_check = assert_no_leaks(timeout=30)
        self.leak_check.__enter__()
        self.executor = aiotf.Executor(workers=2)
        self.owners = {}
        self.closing = set()
        self.runs, self.closes, self.cancelled_closes = [], [], []
        self.opened = 0
        self.open_session()
        self.open_context(async_mode=True)

    def of_kind(self, kind):
        return [key for key, (owner, *_) in self.owners.items() if isinstance(owner, kind)]

    def pick(self, index, kind=object):
        keys = self.of_kind(kind)
        return keys[index % len(keys)]

    def start(self, owner, coroutine, expected):
        self.runs.append(Run(self.loop.create_task(coroutine), owner, expected, owner in self.closing))
        self.let_time_pass(0)

    @rule(seconds=st.sampled_from([0, 0.0005, 0.01]))
    def let_time_pass(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    @precondition(lambda self: len(self.owners) < 4)
    @rule(async_mode=st.booleans())
    def open_context(self, async_mode):
        self.opened += 1
        self.owners[self.opened] = (aiotf.EagerContext(async_mode=async_mode, executor=self.executor, max_pending=8),)

    @precondition(lambda self: len(self.owners) < 4)
    @rule()
    def open_session(self):
        session = aiotf.Session(self.graph, executor=self.executor)
        self.opened += 1
        self.owners[self.opened] = session, session.make_callable("double:0", ["x:0"], batching=aiotf.Batching(4))

    @precondition(lambda self: self.of_kind(aiotf.Session))
    @rule(index=PICK, n=st.sampled_from([0, 5, 2000, FOR_EVER]))
    def run_loop(self, index, n):
        owner = self.pick(index, aiotf.Session)
        self.start(owner, self.owners[owner][0].run("loop:0", {"n:0": n}), None if n == FOR_EVER else n * (n - 1) // 2)

    @precondition(lambda self: self.of_kind(aiotf.Session))
    @rule(index=PICK, count=st.integers(1, 6))
    def run_batched(self, index, count):
        owner = self.pick(index, aiotf.Session)
        for x in range(count):
            self.start(owner, self.owners[owner][1]([[x, index]]), [[2 * x, 2 * index]])

    @precondition(lambda self: self.of_kind(aiotf.EagerContext))
    @rule(index=PICK, n=st.sampled_from([1, 40]))
    def run_eager_ops(self, index, n):
        owner = self.pick(index, aiotf.EagerContext)
        self.start(owner, sum_eagerly(self.owners[owner][0], n), n * (n - 1) // 2)

    @precondition(lambda self: self.of_kind(aiotf.EagerContext))
    @rule(index=PICK, n=st.sampled_from([5, FOR_EVER]))
    def run_eager_loop(self, index, n):
        owner = self.pick(index, aiotf.EagerContext)
        self.start(owner, count_in_stream(self.owners[owner][0], n), None if n == FOR_EVER else n)

    @precondition(lambda self: self.of_kind(aiotf.EagerContext))
    @rule(index=PICK)
    def fail_an_eager_op(self, index):
        owner = self.pick(index, aiotf.EagerContext)
        self.start(owner, fail_in_stream(self.owners[owner][0], index), -index)

    @precondition(lambda self: self.runs)
    @rule(index=PICK)
    def cancel(self, index):
        run = self.runs[-1 - index % len(self.runs)]
        run.cancelled |= run.task.cancel()

    @precondition(lambda self: self.owners)
    @rule(index=PICK, cancelled=st.booleans())
    def close(self, index, cancelled):
        owner = self.pick(index)
        self.closing.add(owner)
        close = self.loop.create_task(self.owners[owner][0].aclose())
        (self.cancelled_closes if cancelled else self.closes).append(close)
        self.let_time_pass(0)
        if cancelled:
            close.cancel()
        # Eager work is many calls, and a close refuses those still to come.
        if cancelled or owner in self.of_kind(aiotf.EagerContext):
            for run in self.runs:
                run.may_be_refused |= run.owner == owner

    @precondition(lambda self: self.owners)
    @rule(index=PICK)
    def drop_and_collect(self, index):
        del self.owners[self.pick(index)]
        gc.collect(1)

    async def finish(self):
        for run in self.runs:
            if run.expected is None:
                run.cancelled |= run.task.cancel()
        for run in self.runs:
            await asyncio.wait([run.task], timeout=60)
            if run.task.cancelled():
                assert run.cancelled
            elif run.task.exception() is not None:
                assert isinstance(run.task.exception(), errors.ClosedError), run.task.exception()
                assert run.may_be_refused
            else:
                assert run.task.result().tolist() == run.expected
        for owner, *_ in self.owners.values():
            await owner.aclose()
        await asyncio.wait_for(asyncio.gather(*self.closes, self.executor.aclose()), 60)
        for close in self.cancelled_closes:
            with contextlib.suppress(asyncio.CancelledError):
                await close

    def teardown(self):
        self.loop.run_until_complete(self.finish())
        self.loop.close()
        self.runs.clear()
        self.leak_check.__exit__(None, None, None)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("sequences", [3, pytest.param(100, marks=pytest.mark.slow)])
def test_any_sequence_keeps_the_contract(exported_graph, sequences):
    limits = settings(derandomize=True, deadline=None, database=None, max_examples=sequences, stateful_step_count=25)
    run_state_machine_as_test(lambda: Machine(exported_graph), settings=limits)
    gc.collect()  # or a dropped object would warn during a later test
