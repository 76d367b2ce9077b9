"""Decides which steps run together: it keeps cohorts whole, limits padding, and waits a moment for those who are due.

Callers that step as fast as they can all come back within a moment of their batch's end. A batcher that took whatever
was waiting would leave with the first of them, and the cohort would be split and joined anew at every step.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple, cast

from aiotf._calls.batch import Batch
from aiotf._calls.batch_layout import Key
from aiotf._calls.batcher import Batcher, Group
from aiotf._calls.batching import Batching
from aiotf._calls.call import Call
from aiotf._model.sequences.endpoint import StepEndpoint
from aiotf._model.sequences.layout import StepLayout
from aiotf._model.sequences.runner import StepRunner
from aiotf._model.sequences.turns import SequenceCall, SequenceLifetime

# No batch is held for the sake of runs that are quicker than this, since the wait would cost more than a run.
_QUICK_SECONDS = 0.002
# After its batch has ended, a sequence is waited for during this part of a usual run, and for 20 ms at most.
_GRACE_OF_A_RUN, _LONGEST_GRACE_SECONDS = 0.25, 0.02
# A batch that is still running is waited for until it has taken so many usual runs. No step is held for longer.
_PATIENCE_IN_RUNS = 3
# A batch may have as many bytes of padding as of real state, or this many if that is more.
_FREE_PADDING_BYTES = 1 << 24
# To find whole cohorts for a batch, so many batches' worth of waiting steps are looked at.
_LOOK_AHEAD_BATCHES = 4


class _Load(NamedTuple):
    """The state of some steps: its rows, its bytes, and the bytes of its largest row, to which the rest are padded."""

    rows: int = 0
    bytes: int = 0
    widest: int = 0

    def plus(self, other: "_Load") -> "_Load":
        return _Load(self.rows + other.rows, self.bytes + other.bytes, max(self.widest, other.widest))

    def fits(self, most_rows: int) -> bool:
        return self.rows <= most_rows and self.rows * self.widest - self.bytes <= max(self.bytes, _FREE_PADDING_BYTES)


@dataclass
class _Due:
    """The sequences of a batch that are expected back, since each was quick to come back the last time."""

    key: Key | None
    sequences: list[SequenceLifetime]
    load: _Load
    began: float
    until: float

    def is_awaited(self) -> bool:
        return any(sequence.stepped_at < self.began and not sequence.closing for sequence in self.sequences)


class StepBatcher(Batcher):
    """All its state is under LOCK."""

    runner: StepRunner
    _layout: StepLayout

    def __init__(self, endpoint: StepEndpoint, settings: Batching) -> None:
        layout = StepLayout(endpoint, settings)
        super().__init__(endpoint, layout, settings, StepRunner(endpoint, layout, settings))
        self._due: dict[Batch, _Due] = {}

    def _form_one_batch(self, calls: list[Call], keys: list[Key | None]) -> bool:
        """A step that has left has no arrays any more, and those that may be padded are chosen with care."""
        if not calls or calls[0].done or (self._layout.front_padded and len(calls) > 1):
            return False
        return super()._form_one_batch(calls, keys)

    def _join_groups(self, calls: list[Call], keys: list[Key | None]) -> None:
        super()._join_groups(calls, keys)
        _forget_arrays_of_those_who_left(calls)

    def _first_batch(self, group: Group) -> tuple[list[Call], bool]:
        """The oldest step, and then whatever fits, with each cohort's steps taken all together or not at all."""
        first = next(iter(group))
        if group.key is None or not (self._layout.front_padded or first.args[0].cohort):
            return super()._first_batch(group)
        cohorts: dict[object, list[Call]] = {}
        for call in itertools.islice(group, _LOOK_AHEAD_BATCHES * self._max_size):
            cohorts.setdefault(call.args[0].cohort or call, []).append(call)
        chosen: list[Call] = []
        load, is_full = _Load(), False
        for calls in cohorts.values():
            if chosen and load.rows + sum(call.rows for call in calls) > group.most_rows:
                is_full = True
                continue
            for call in calls:
                more = load.plus(self._load([call]))
                if not chosen or more.fits(group.most_rows):
                    chosen.append(call)
                    load = more
        return chosen, is_full or load.rows >= group.most_rows

    def _load(self, calls: Sequence[Call]) -> _Load:
        sizes = [(call.rows, self._layout.state_bytes(call.arrays)) for call in calls]
        widest = max(size // rows for rows, size in sizes)
        return _Load(sum(rows for rows, _ in sizes), sum(size for _, size in sizes), widest)

    def _hold_until(self, group: Group, calls: list[Call]) -> float:
        until = super()._hold_until(group, calls)
        if expected := [due for due in self._due.values() if due.key == group.key and due.is_awaited()]:
            load = self._load(calls)
            latest = max((due.until for due in expected if load.plus(due.load).fits(group.most_rows)), default=0.0)
            until = max(until, min(latest, group.oldest() + _PATIENCE_IN_RUNS * self.runner.usual_seconds()))
        return until

    def _take(self, batch: Batch, calls: list[Call], could_not_grow: bool = False) -> None:
        super()._take(batch, calls, could_not_grow)
        if len(batch.calls) < len(calls):
            _forget_arrays_of_those_who_left(calls)
        usual, now = self.runner.usual_seconds(), perf_counter()
        self._due = {other: due for other, due in self._due.items() if due.until > now or not other.done}
        if usual >= _QUICK_SECONDS:
            grace = self._grace()
            steps = cast(list[SequenceCall], batch.calls)
            prompt = [step for step in steps if step.rows and _is_prompt(step, grace)]
            if prompt:
                traits, key = self._endpoint.plan.traits(), self._layout.classify(prompt[0].arrays)[1]
                # How long a loop or a blocking op takes depends on the values, so nobody waits for such a run to end.
                until = now if traits.loops or traits.blocks else now + _PATIENCE_IN_RUNS * usual
                self._due[batch] = _Due(key, [step.sequence for step in prompt], self._load(prompt), now, until)
        self._may_hold = bool(self._max_delay or self._due)

    def _after_batch(self, batch: Batch) -> None:
        if (due := self._due.get(batch)) is not None:
            due.until = perf_counter() + self._grace()
            self._arrived.ring()  # a batch that is being held works out anew for how long
        super()._after_batch(batch)

    def _grace(self) -> float:
        return min(_GRACE_OF_A_RUN * self.runner.usual_seconds(), _LONGEST_GRACE_SECONDS)


def _forget_arrays_of_those_who_left(calls: list[Call]) -> None:
    """A step may leave while a worker converts its inputs. The error that its caller keeps must not hold the state."""
    for call in calls:
        if call.done:
            call.arrays = ()


def _is_prompt(step: SequenceCall, grace: float) -> bool:
    answered_at = step.sequence.answered_at
    return answered_at is None or step.created - answered_at <= grace
