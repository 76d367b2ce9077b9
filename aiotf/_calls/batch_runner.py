"""Runs the calls of one batch, and gives each the answer that it would have had alone."""

import copy
import statistics
from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import TypeGuard

import numpy as np

from aiotf._calls.batch import Batch
from aiotf._calls.batch_layout import Key, Layout
from aiotf._calls.batching import Batching
from aiotf._calls.call import Call, Endpoint
from aiotf._calls.independence import Independence, NotBatchable
from aiotf._core.job import Job
from aiotf._core.lock import LOCK
from aiotf._values.dtypes import Array
from aiotf.errors import DeadlineExceededError, Error, InvalidArgumentError, ResourceExhaustedError, UnavailableError

# Errors that no caller's rows are the cause of, so that a smaller batch would meet them too.
_NO_ROW_AT_FAULT = (DeadlineExceededError, UnavailableError)
# A run that a caller has left is too slow once it has taken three times as long as usual, and at least 0.1 s.
_SLOW_RUNS, _SLOW_SECONDS = 3, 0.1


class BatchRunner:
    def __init__(self, endpoint: Endpoint, layout: Layout, settings: Batching) -> None:
        self._endpoint = endpoint
        self._layout = layout
        self._settings = settings
        self._sizes = tuple(settings.allowed_sizes)
        self._independence = Independence(endpoint, layout, settings)
        self._recent_seconds: deque[float] = deque(maxlen=9)

    def answer(self, batch: Batch, key: Key | None, calls: Sequence[Call], patience: float = 1) -> None:
        """Give every call its value or its error, or raise `NotBatchable`."""
        try:
            self._set_values(batch, key, calls, patience)
            return
        except NotBatchable:
            raise
        except MemoryError as caught:
            error: BaseException = ResourceExhaustedError(f"The batch does not fit in memory. {caught}")
        except BaseException as caught:
            error = caught
        if batch.stopped:
            # Each rerun may take twice as long, so that callers who keep leaving cannot keep the rest from an answer.
            self._answer_those_who_stay(batch, key, calls, 2 * patience)
        elif len(calls) > 1 and _may_blame_a_row(error) and self._may_repeat():
            self._answer_in_halves(batch, key, calls, error)
        else:
            for call in calls:  # one each, since raising writes to an exception
                call.error = error if len(calls) == 1 else copy.copy(error)
        del error  # its traceback holds this frame, and the inputs would wait for the garbage collector

    def warm_up(self, job: Job, arrays: list[Array]) -> None:
        """Run a sample as it is, or at every allowed size if there are such."""
        plan = self._endpoint.plan
        rows, key = self._layout.classify(arrays)
        try:
            self._independence.require_joinable(key, arrays)
            sizes = () if self._independence.writer else self._sizes
        except NotBatchable:
            sizes = ()
        if key is None or not sizes:
            plan.run(job, arrays)
        else:
            for size in sizes:
                plan.run(job, self._layout.select(key, arrays, np.arange(size) % rows))

    def can_join(self, job: Job, arrays: list[Array]) -> bool:
        """Whether these rows, run together, get the answers that they would get singly."""
        rows, key = self._layout.classify(arrays)
        try:
            self._independence.require_joinable(key, arrays)
            if key is not None and rows > 1:
                self._independence.check(job, key, [arrays], arrays, None)
        except NotBatchable:
            return False
        return key is not None and not self._independence.writer

    def _may_repeat(self) -> bool:
        return self._settings.retry and not self._independence.writer

    def _answer_those_who_stay(self, batch: Batch, key: Key | None, calls: Sequence[Call], patience: float) -> None:
        # In one step, so that a caller leaves either before this, or from a run that it can stop.
        with LOCK:
            batch.go_on_without_those_who_left()
            batch.in_run = rest = [call for call in calls if not call.done]
        if rest:
            self.answer(batch, key, rest, patience)

    def _answer_in_halves(self, batch: Batch, key: Key | None, calls: Sequence[Call], error: Error) -> None:
        for half in calls[: len(calls) // 2], calls[len(calls) // 2 :]:
            self._answer_those_who_stay(batch, key, half, 1)
            if batch.calls and batch.calls[-1] not in half:  # the last are answered as the worker falls free
                batch.answer_early(half)
        all_succeed = all(call.value is not None and not call.stopped for call in calls)
        if all_succeed and isinstance(error, InvalidArgumentError):
            self._independence.note_failure_when_joined(error)

    def _set_values(self, batch: Batch, key: Key | None, calls: Sequence[Call], patience: float) -> None:
        present, first = self._endpoint.present, calls[0]
        batch.too_slow_at = None
        if key is None or (len(calls) == 1 and self._runs_as_it_is(first.rows)):
            first.batch_size = first.rows
            first.value = present(self._counted_run(batch, first.arrays, first.rows))
            return
        self._independence.require_joinable(key, first.arrays)
        if len(calls) == 1:
            first.batch_size = self._size_for(min(first.rows, self._settings.max_size))
            first.value = present(self._run_in_parts(batch, key, first.arrays, first.rows))
            return
        if self._may_repeat():
            start = perf_counter()
            batch.too_slow_at = lambda: start + patience * self._slow_seconds()
        rows = [call.rows for call in calls]
        results, size = self._run_joined(batch, key, [call.arrays for call in calls], sum(rows))
        shares = [self._layout.share_out(result, rows) for result in results]
        for call, *own in zip(calls, *shares):  # noqa: B905  # strict= is slow
            call.batch_size, call.value = size, present(own)

    def _runs_as_it_is(self, rows: int) -> bool:
        fits = rows <= self._settings.max_size and (not self._sizes or rows in self._sizes)
        return fits or bool(self._independence.writer)

    def _size_for(self, rows: int) -> int:
        """The next allowed size. A batch is filled with repeated rows, so one that writes state is not filled."""
        if not self._sizes or self._independence.writer:
            return rows
        return next(size for size in self._sizes if size >= rows)

    def _run_in_parts(self, batch: Batch, key: Key, arrays: Sequence[Array], rows: int) -> list[Array]:
        most, parts = self._settings.max_size, []
        for start in range(0, rows, most):
            count = min(most, rows - start)
            part = self._layout.select(key, arrays, slice(start, start + count))
            results, _ = self._run_joined(batch, key, [part], count)
            parts.append([result[:count] for result in results])
        if most == 1 < rows:  # no part had two rows, so none has shown whether they mix
            self._independence.check(batch, key, [pair := self._layout.select(key, arrays, slice(2))], pair, None)
        self._independence.check_parts_agree(parts)
        return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]

    def _run_joined(self, batch: Batch, key: Key, parts: list[Sequence[Array]], rows: int) -> tuple[list[Array], int]:
        """The outputs for the parts' rows and for any that fill the batch, and the number of both."""
        arrays, size = self._layout.join(key, parts), self._size_for(rows)
        if size != rows:
            arrays = self._layout.select(key, arrays, np.arange(size) % rows)
        start = perf_counter()
        results = self._counted_run(batch, arrays, size)
        self._recent_seconds.append(perf_counter() - start)
        self._independence.check(batch, key, parts, arrays, results)
        return results, size

    def _counted_run(self, batch: Batch, arrays: Sequence[Array], size: int) -> list[Array]:
        start = perf_counter()
        try:
            return self._endpoint.run(batch, arrays)
        finally:
            self._endpoint.recorder.count_run(perf_counter() - start, size)

    def _slow_seconds(self) -> float:
        # A plan's first run is slow, as it optimizes the graph. With a 0 beside it, that run alone is not the median.
        return max(_SLOW_SECONDS, _SLOW_RUNS * statistics.median_low([0, *self._recent_seconds.copy()]))


def _may_blame_a_row(error: BaseException) -> TypeGuard[Error]:
    return isinstance(error, Error) and not isinstance(error, _NO_ROW_AT_FAULT)
