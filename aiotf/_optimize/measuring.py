"""Times an optimized signature against the plain one, within a share of the time that loading has taken."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import NamedTuple

from aiotf._core.job import RUNNING, Job
from aiotf._core.threads import background
from aiotf._session.plan import RunPlan
from aiotf._values.dtypes import Array

# Measuring may take this share of the time that the rest of the load has taken so far.
SHARE_OF_LOAD = 0.3
CALLERS = 4
# A plan is kept if it makes this much of the plain one's speed. It is below 1 so that noise does not decide a tie.
LEAST_GAIN = 0.97
# From this gain on, more rounds would not change the choice.
_CLEAR_GAIN = 1.15
# Other work on the machine slows a plan with several threads more than one with a single thread, by up to about this.
_BEYOND_DOUBT = 1.05
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 12
# A turn repeats a quick run for this long, so that starting threads and reading the clock do not count.
_TURN_SECONDS = 0.002


class Budget:
    """The seconds that measuring may still take."""

    def __init__(self, job: Job) -> None:
        self._start, self._spent = job.began or perf_counter(), 0.0
        self._since: float | None = None

    def left(self) -> float:
        now = perf_counter()
        spent = self._spent + (0 if self._since is None else now - self._since)
        return (now - self._start - spent) * SHARE_OF_LOAD - spent

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        self._since = since = perf_counter()
        try:
            yield
        finally:
            self._spent, self._since = self._spent + perf_counter() - since, None


class Gains(NamedTuple):
    """How many times as fast as the plain plan another is. None where there was no time to measure."""

    alone: float | None = None
    together: float | None = None  # with CALLERS at once

    @property
    def is_slower(self) -> bool:
        return any(gain is not None and gain < LEAST_GAIN for gain in self)

    def __str__(self) -> str:
        if self.alone is None:
            return "its speed was not measured, as that would have taken too long"
        together = "" if self.together is None else f" and {self.together:.2f} for {CALLERS}"
        return f"it measured {self.alone:.2f} times the saved signature's speed for 1 caller{together}"


def measure(job: Job, budget: Budget, plain: RunPlan, other: RunPlan, feeds: Sequence[Array]) -> Gains:
    """Both plans have run before. They take turns, and each one's best turn counts, since noise only adds time."""
    with budget.spending():
        if budget.left() <= 0 or 2 * (seconds := _turn_alone(job, other, feeds, 1)) > budget.left():
            return Gains()
        runs = math.ceil(_TURN_SECONDS / seconds)

        def gain(turn: Callable[..., float], reserve: float) -> float:
            best, longest = [math.inf, math.inf], 0.0
            for done in range(_MOST_ROUNDS):
                is_clear = done >= _FEWEST_ROUNDS and best[0] / best[1] > _CLEAR_GAIN
                if is_clear or (done and budget.left() - longest < reserve):
                    break
                start = perf_counter()
                best = [min(x, turn(job, plan, feeds, runs)) for x, plan in zip(best, (plain, other), strict=True)]
                longest = perf_counter() - start
            return best[0] / best[1]

        # Each thread's first run of oneDNN's kernels prepares them, so a single round would show nothing.
        fewest_together = _FEWEST_ROUNDS * 2 * CALLERS * runs * seconds
        has_time = budget.left() > 1.25 * fewest_together
        alone = gain(_turn_alone, fewest_together if has_time else 0)
        return Gains(alone, gain(_turn_together, 0) if has_time else None)


def is_faster(job: Job, plan: RunPlan, other: RunPlan, feeds: Sequence[Array]) -> bool:
    """Whether `other` beats `plan` beyond doubt for a lone caller. Both have run before, and a run takes milliseconds.

    A turn is three runs, since the first of them finds the plan's threads asleep.
    """
    best = [math.inf, math.inf]
    for _ in range(_FEWEST_ROUNDS):
        for side, each in enumerate((plan, other)):
            best[side] = min(best[side], *(_turn_alone(job, each, feeds, 1) for _ in range(3)))
    return best[0] / best[1] > _BEYOND_DOUBT


def _turn_alone(job: Job, plan: RunPlan, feeds: Sequence[Array], runs: int) -> float:
    start = perf_counter()
    for _ in range(runs):
        plan.run(job, feeds)
    return perf_counter() - start


def _turn_together(job: Job, plan: RunPlan, feeds: Sequence[Array], runs: int) -> float:
    """The other callers are jobs of the session, so it outlives their runs, and aborting it stops them."""
    ended, errors = threading.Semaphore(0), list[BaseException]()

    def call(caller: Job) -> None:
        try:
            _turn_alone(caller, plan, feeds, runs)
        except BaseException as error:
            errors.append(error)
        finally:
            ended.release()

    start = perf_counter()
    for _ in range(CALLERS - 1):
        _TimedCaller(background, plan.runtime.lifetime, call).force_start()
    _turn_alone(job, plan, feeds, runs)
    for _ in range(CALLERS - 1):
        ended.acquire()
    if errors:
        raise errors.pop()
    return perf_counter() - start


class _TimedCaller(Job):
    def abort(self, reason: BaseException | None) -> None:
        """One that has not begun must still run, since its turn waits for it. A run that has begun is stopped."""
        if self.state is RUNNING:
            super().abort(reason)
