"""The order of a sequence's steps, the moment at which one takes effect, and the end of the sequence.

A step takes effect in its caller's task, and not on the worker, since only that task knows whether it was cancelled:

1. `start` accepts the step and puts it last in `turns`. Only the first there is given the state and may run.
2. The worker makes the new state, and leaves it in the step's answer. The sequence is unchanged.
3. If `wait` returns, the caller's task calls `commit`, with no await between. So no cancellation can fall after the
   state has changed and before `predict` returns.
4. If `wait` raises, even though the answer was there, the step is abandoned, and the new state is dropped with it.
5. Both end the turn. So the next step reads either all of this step's state or none of it. It need not wait for an
   abandoned run to stop, since that run only reads the old state.
"""

import traceback
from collections import OrderedDict
from collections.abc import Sequence
from time import perf_counter
from typing import Any, Protocol, TypeAlias

from aiotf._calls.call import Call, Endpoint
from aiotf._calls.held import HeldCalls
from aiotf._core.job import DONE, NEW, Job, Line
from aiotf._core.lifetime import Lifetime
from aiotf._core.lock import LOCK, completed_under_lock
from aiotf._model.reloading import Versions
from aiotf._model.sequences.cohort import Arrays, Cohort
from aiotf.errors import Error
from aiotf.executor import Pool
from aiotf.native import LiveObject, live

# What a step gives: the outputs that its caller gets, the new state, and the cohort that shares that state's tensors.
Outcome: TypeAlias = tuple[Arrays, Arrays, Cohort | None]

_LIVE = LiveObject("sequence", "")


class SignatureFinder(Protocol):
    def endpoint(self, name: Any) -> Endpoint: ...


class SequenceLifetime(Lifetime):
    """A child of its version's lifetime, which therefore outlasts it. Made and used under LOCK."""

    def __init__(self, versions: Versions, signatures: SignatureFinder) -> None:
        super().__init__("sequence", free=self._drop_state)
        self.pool: Pool = versions.pool
        self.versions = versions
        self.version = versions.current.lifetime
        self.endpoint = signatures.endpoint
        self.kept: Arrays = {}
        self.cohort: Cohort | None = None
        # The accepted jobs that have been neither committed nor abandoned, in the order of their calls.
        self.turns: dict[Turn, None] = {}
        self.behind: Line = OrderedDict()  # where those after the first wait
        # By `perf_counter`: when the last step that took effect ended, and when the latest step got its turn.
        self.answered_at: float | None = None
        self.stepped_at = 0.0
        self._has_ended = False

    @property
    def holds(self) -> Sequence[HeldCalls]:
        return self.versions.holds

    def open(self) -> None:
        self.version.adopt(self)
        live[id(self)] = _LIVE  # no native object can have that address, since the version holds this one

    def replace_state(self, kept: Arrays, cohort: Cohort | None) -> None:
        """A close does not wait for a caller to take its answer, so a step may be committed after the end."""
        if self._has_ended:
            left, kept, cohort = cohort, {}, None
        else:
            left = self.cohort
        self.kept, self.cohort = kept, cohort
        if left is not None and left is not cohort:
            left.leave(self)

    def end_turn(self, turn: "Turn") -> None:
        self.turns.pop(turn, None)
        for first in self.turns:
            if first in self.behind:
                first.proceed()
            return
        if self.cohort is not None:
            self.cohort.release_idle_members()

    def abandon_orphans(self) -> None:
        """A task whose loop was closed under it will never end its turn."""
        for turn in [turn for turn in self.turns if turn.is_orphaned()]:
            turn.abandon()

    @completed_under_lock
    def close(self) -> None:
        self.abandon_orphans()
        super().close()

    def _drop_state(self) -> None:
        with LOCK:
            self.replace_state({}, None)
            self._has_ended = True
            live.pop(id(self), None)


class Turn(Job):
    """A job that waits for the sequence's earlier ones. Both the sequence and its version wait for it to be done."""

    sequence: SequenceLifetime

    def proceed(self) -> None:
        """Under LOCK, when it is first: take the state, and enter the line for a worker or a batch."""
        raise NotImplementedError

    def accept(self) -> None:
        sequence = self.sequence
        if sequence.closing:
            raise sequence.refusal()
        if sequence.turns:
            sequence.abandon_orphans()
        Job.accept(self)
        sequence.jobs.add(self)
        sequence.turns[self] = None

    def line_up(self) -> None:
        """Under LOCK."""
        if next(iter(self.sequence.turns)) is self:
            self.proceed()
        else:
            self.wait_in(self.sequence.behind)

    def refusal(self) -> Error:
        return self.sequence.refusal() if self.sequence.closing else super().refusal()

    def finish(self) -> None:
        # The worker's frames hold the state, which a caller who keeps the error must not keep alive.
        if isinstance(error := self.error, Error):
            error.__traceback__ = error.__context__ = None
        elif error is not None:
            traceback.clear_frames(error.__traceback__)
        sequence = self.sequence
        sequence.jobs.discard(self)
        if sequence.closing:
            sequence.free_if_drained()
        Job.finish(self)

    @completed_under_lock
    def abandon(self) -> None:
        super().abandon()
        self.sequence.end_turn(self)


class StateCopy(Turn):
    """Answers `Sequence.state`."""

    def __init__(self, sequence: SequenceLifetime) -> None:
        super().__init__(sequence.pool, sequence.version, lambda job, kept: {n: kept[n].copy() for n in sorted(kept)})
        self.sequence = sequence

    def start(self) -> None:
        with LOCK:
            if self.state is NEW:
                self.accept()
                self.line_up()

    def proceed(self) -> None:
        self.args = (self.sequence.kept,)
        self.pool.submit(self)


class Request:
    """What a step is to work on. It is the step's one argument, so it is dropped when the step is done."""

    __slots__ = ("cohort", "inputs", "kept", "sequence")
    # Set at the step's turn.
    kept: Arrays
    cohort: Cohort | None

    def __init__(self, sequence: SequenceLifetime, inputs: Any) -> None:
        self.sequence = sequence
        self.inputs = inputs


class SequenceCall(Turn, Call):
    """One step. Its answer is an `Outcome`."""

    def __init__(self, sequence: SequenceLifetime, name: Any, inputs: Any) -> None:
        self.sequence = self.endpoints = sequence
        self.pool = sequence.pool
        self.name = name
        self.args = (Request(sequence, inputs),)
        self.created = perf_counter()

    def dispatch(self) -> None:
        if holds := self.sequence.versions.holds:
            holds[-1].add(self)
        else:
            self.line_up()

    def proceed(self) -> None:
        sequence, request, batcher = self.sequence, self.args[0], self.endpoint.batcher
        request.kept, request.cohort = sequence.kept, sequence.cohort
        sequence.stepped_at = perf_counter()
        if batcher is None:
            self.pool.submit(self)
        else:
            batcher.add(self)

    def commit(self) -> Arrays:
        """Make the answer's state the sequence's, and return the outputs. If Ctrl-C interrupts it, call `abandon`."""
        outcome: Outcome = self.value
        outputs, kept, cohort = outcome
        sequence = self.sequence
        with LOCK:
            self.value = None
            sequence.replace_state(kept, cohort)
            sequence.answered_at = self.ended
            sequence.end_turn(self)
        return outputs

    def discard(self, outcome: Outcome) -> None:
        if (cohort := outcome[2]) is not None:
            cohort.leave(self.sequence)

    def abort(self, reason: BaseException | None) -> None:
        super().abort(reason)
        if self.state is DONE:
            self.arrays = ()  # which hold the state, if a batcher has looked at the step
