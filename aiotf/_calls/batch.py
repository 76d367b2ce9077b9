"""One turn of a batcher on a worker, and the calls that it has taken on."""

import time
from collections.abc import Callable, Sequence
from time import perf_counter

from aiotf._calls.call import Call, Endpoint
from aiotf._core.job import RUNNING, Job
from aiotf._core.lock import LOCK
from aiotf._core.threads import chore
from aiotf._core.wakeup import notify_all

_WATCH_SECONDS = 0.01
_Step = Callable[["Batch"], object]


class Batch(Job):
    """Whatever happens in it, each of its calls is answered, or handed back, by the time that it is done."""

    # When to stop the present run if a caller has left, so that the others can run without it. None: never.
    too_slow_at: Callable[[], float] | None = None
    in_run: Sequence[Call] = ()  # the calls that the present run is for: all, unless a failed batch has been halved
    _watched = False

    def __init__(self, endpoint: Endpoint, function: _Step, on_finish: _Step) -> None:
        super().__init__(endpoint.plan.runtime.pool, endpoint.owner, function)
        self.calls: list[Call] = []
        self._recorder = endpoint.recorder
        self._on_finish = on_finish

    def take(self, calls: list[Call]) -> None:
        """Under LOCK."""
        self.calls = self.in_run = calls
        now, on_leave = perf_counter(), self._caller_left
        for call in calls:
            call.begin()
            call.started, call.on_leave = now, on_leave

    def answer_early(self, calls: Sequence[Call]) -> None:
        """For calls that have their value or error while the batch goes on with others."""
        with LOCK:
            answered = [call for call in calls if not call.done]
            self._finish_calls(answered)
            self.calls = [call for call in self.calls if not call.done]
        notify_all(answered)

    def go_on_without_those_who_left(self) -> None:
        """Take back a stop. If a close made it, every call has been stopped too, and none is left."""
        with LOCK:
            left = [call for call in self.calls if call.stopped]
            for call in left:
                call.error = call.refusal()
            self.answer_early(left)
            self.resume()

    def hand_back(self) -> list[Call]:
        """Under LOCK: give up the calls that still have a caller, so that each can run by itself."""
        self.go_on_without_those_who_left()
        calls, self.calls = self.calls, []
        for call in calls:
            call.started = call.on_leave = None
            call.put_back()
        return calls

    def finish(self) -> None:
        if self.error is not None:  # not from a run, which the runner reports, but from the batching itself
            for call in self.calls:
                call.error = self.error
        self._finish_calls(self.calls)
        self._on_finish(self)
        self.too_slow_at, self.in_run = None, ()
        super().finish()

    def notify(self) -> None:
        # Only now that the worker is free: woken any sooner, a caller's next call would find it busy.
        calls, self.calls = self.calls, []
        notify_all(calls)

    def _finish_calls(self, calls: Sequence[Call]) -> None:
        if calls:
            now, started = perf_counter(), calls[0].started or 0.0
            waits = []
            for call in calls:
                waits.append(started - call.created)
                call.ended, call.on_leave = now, None
                call.args = call.arrays = ()
                call.finish()
            self._recorder.count_waits(waits)

    def _caller_left(self) -> None:
        if all(call.stopped for call in reversed(self.in_run)):
            self.abort(None)
        elif not self._watched:
            chore(self._stop_when_too_slow)
            self._watched = True

    def _stop_when_too_slow(self) -> None:
        """Stop a slow run once a caller has left. That caller's row may be the cause, and the rest can run again."""
        while self.state is RUNNING:
            time.sleep(_WATCH_SECONDS)
            with LOCK:
                is_slow = self.too_slow_at is not None and perf_counter() >= self.too_slow_at()
                if is_slow and any(call.stopped for call in self.in_run):
                    self.abort(None)
