"""Runs the calls of one batch, and gives each the answer that it would have had alone."""

import copy
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import cast

import numpy as np

from aiotf._batch_layout import BatchAxisError, Key, Layout
from aiotf._batching import Batching
from aiotf._dtypes import Array
from aiotf._entry import Call, Entry
from aiotf._pool import Job
from aiotf.errors import DeadlineExceededError, Error, InvalidArgumentError, UnavailableError

_NO_CALLER_AT_FAULT = (BatchAxisError, DeadlineExceededError, UnavailableError)
_MOST_KEYS_REMEMBERED = 4096
_PROVEN = -1


class BatchRunner:
    def __init__(self, entry: Entry, layout: Layout, settings: Batching) -> None:
        self.layout = layout
        self._entry = entry
        self._settings = settings
        self._sizes = tuple(settings.allowed_sizes)
        # Key -> the one number of rows that the outputs have been seen to follow, or _PROVEN after a second.
        self._followed: dict[Key, int] = {}

    def run(self, job: Job, calls: Sequence[Call], answer: Callable[[Sequence[Call]], None]) -> None:
        """Set each call's value or error, and pass it to `answer` once."""
        try:
            if job.stopped or all(call.stopped for call in calls):
                raise job.owner.refusal()
            parts = self._run_together(job, calls)
        except BaseException as error:
            if len(calls) > 1 and not job.stopped and self._may_retry(error):
                parts = calls[: len(calls) // 2], calls[len(calls) // 2 :]
            else:
                parts = None
                for call in calls:  # one each, since raising writes to an exception
                    call.error = error if len(calls) == 1 else copy.copy(error)
        if parts is None:
            answer(calls)
        else:
            for part in parts:
                self.run(job, part, answer)

    def warm_up(self, job: Job, arrays: list[Array]) -> None:
        """Run a sample, at every allowed size if there are such."""
        rows, key = self.layout.classify(arrays)
        if key is None or not self._sizes:
            self._entry.plan.run(job, arrays)
            return
        for size in self._sizes:
            self._run_sized(job, key, self.layout.select(key, arrays, np.arange(size) % rows), size)

    def _may_retry(self, error: BaseException) -> bool:
        if not self._settings.retry or not isinstance(error, Error) or isinstance(error, _NO_CALLER_AT_FAULT):
            return False
        return not self._entry.plan.traits().writes_state

    def _run_together(self, job: Job, calls: Sequence[Call]) -> tuple[Sequence[Call], Sequence[Call]] | None:
        """Set the calls' values, or return them in two parts that must run apart."""
        entry, first = self._entry, calls[0]
        key = cast("Key | None", first.key)
        if key is None:
            first.value = entry.present(self._timed(job, first.arrays, 0))
        elif len(calls) == 1:
            first.value = entry.present(self._run_whole(job, key, first.arrays, first.rows))
        else:
            arrays = self.layout.join(key, [call.arrays for call in calls])
            rows = sum([call.rows for call in calls])
            # An output may have as many elements as the batch has rows by chance, and would be mis-sliced.
            if self._followed.get(key, rows) == rows:
                if not entry.plan.traits().writes_state:
                    self._probe(job, key, arrays, rows)
                elif any(rows in array.shape[1:] for array in arrays):
                    return calls[:1], calls[1:]
            results = self._run_rows(job, key, arrays, rows)
            start = 0
            for call in calls:
                end = start + call.rows
                # Copies, since a view would show every caller's rows and keep them alive.
                call.value = entry.present([result[start:end].copy() for result in results])
                start = end
        return None

    def _run_whole(self, job: Job, key: Key, arrays: list[Array], rows: int) -> list[Array]:
        most = self._settings.max_size
        if rows <= most:
            return self._run_rows(job, key, arrays, rows)
        return self.layout.rejoin(
            [
                self._run_rows(job, key, self.layout.select(key, arrays, slice(at, at + most)), min(most, rows - at))
                for at in range(0, rows, most)
            ]
        )

    def _run_rows(self, job: Job, key: Key, arrays: list[Array], rows: int) -> list[Array]:
        size = next(size for size in self._sizes if size >= rows) if self._sizes else rows
        if size == rows:
            return self._run_sized(job, key, arrays, size, counted=True)
        if self._entry.plan.traits().writes_state:
            raise InvalidArgumentError("allowed_sizes fills a batch with repeated rows, but this run writes state.")
        results = self._run_sized(job, key, self.layout.select(key, arrays, np.arange(size) % rows), size, counted=True)
        return [result[:rows].copy() for result in results]

    def _probe(self, job: Job, key: Key, arrays: list[Array], rows: int) -> None:
        """Run the first row at another size than the batch's."""
        own = next((size for size in self._sizes if size >= rows), rows)
        other = next((size for size in self._sizes or (1,) if size != own), None)
        if other is not None and self._followed.get(key, own) == own:
            self._run_sized(job, key, self.layout.select(key, arrays, np.zeros(other, int)), other)

    def _run_sized(self, job: Job, key: Key, arrays: list[Array], size: int, counted: bool = False) -> list[Array]:
        results = self._timed(job, arrays, size) if counted else self._entry.plan.run(job, arrays)
        self.layout.check_outputs(results, size)
        followed = self._followed
        if followed.setdefault(key, size) != size:
            followed[key] = _PROVEN
        if len(followed) > _MOST_KEYS_REMEMBERED:
            followed.clear()
        return results

    def _timed(self, job: Job, arrays: list[Array], size: int) -> list[Array]:
        recorder = self._entry.recorder
        if size:
            recorder.batch_sizes[size] += 1
        start = perf_counter()
        try:
            return self._entry.plan.run(job, arrays)
        finally:
            recorder.runs.add(perf_counter() - start)
