"""Runs the steps of one batch, and gives each the outputs and the state that it would have had alone."""

import dataclasses
import itertools
from collections.abc import Sequence
from time import perf_counter

from aiotf._calls.batch import Batch
from aiotf._calls.batch_layout import PADDED, SHARED, Key
from aiotf._calls.batch_runner import BatchRunner
from aiotf._calls.batching import Batching
from aiotf._calls.call import Call
from aiotf._calls.independence import Independence, NotBatchable
from aiotf._core.lock import LOCK
from aiotf._model.sequences.cohort import Cohort, Joined
from aiotf._model.sequences.endpoint import StepEndpoint
from aiotf._model.sequences.layout import FEWEST_SHARED_BYTES, StepLayout
from aiotf._model.sequences.turns import Request
from aiotf._values.dtypes import Array


class _PaddingCheck(Independence):
    """Its refusal stops only the padding, so that states of equal lengths still share batches.

    `assume_independent` does not skip it, since it also checks where aiotf takes the padding of the new state to be.
    """

    consequence = "is batched without padding"

    def __init__(self, endpoint: StepEndpoint, layout: StepLayout, settings: Batching) -> None:
        super().__init__(endpoint, layout, dataclasses.replace(settings, assume_independent=False))

    def _note_refusal(self, reason: str, may_be_assumed: bool = True) -> None:
        super()._note_refusal(reason, may_be_assumed=False)


class StepRunner(BatchRunner):
    _endpoint: StepEndpoint
    _layout: StepLayout

    def __init__(self, endpoint: StepEndpoint, layout: StepLayout, settings: Batching) -> None:
        super().__init__(endpoint, layout, settings)
        self._padding_check = _PaddingCheck(endpoint, layout, settings)

    def usual_seconds(self) -> float:
        """The quickest of the recent runs, or 0 while there is only the first, which optimizes the graph."""
        recent = self._recent_seconds.copy()
        return min(recent) if len(recent) > 1 else 0.0

    def _counted_run(self, batch: Batch, arrays: Sequence[Array], size: int) -> list[Array]:
        start = perf_counter()
        results = super()._counted_run(batch, arrays, size)
        self._recent_seconds.append(perf_counter() - start)
        return results

    def _set_values(self, batch: Batch, key: Key | None, calls: Sequence[Call], patience: float) -> None:
        first = calls[0]
        batch.too_slow_at = None
        is_too_large = first.rows > self._settings.max_size  # splitting it would split and join its state at each step
        if key is None or (len(calls) == 1 and (is_too_large or self._runs_as_it_is(first.rows))):
            first.batch_size = first.rows
            first.value = self._endpoint.outcome(first.args[0], self._counted_run(batch, first.arrays, first.rows))
            return
        self._independence.require_joinable(key, first.arrays)
        if len(calls) > 1 and self._may_repeat():
            start = perf_counter()
            batch.too_slow_at = lambda: start + patience * self._slow_seconds()
        if not self._run_together(batch, key, calls):
            self._run_apart(batch, calls)

    def _run_together(self, batch: Batch, key: Key, calls: Sequence[Call]) -> bool:
        """False if the calls need padding that the model has been found not to ignore."""
        layout = self._layout
        cohort: Cohort | None = calls[0].args[0].cohort
        if cohort is not None:
            places = cohort.places
            calls = sorted(calls, key=lambda call: places.get(call.args[0].sequence, 0))
        parts = [call.arrays for call in calls]
        padded: set[int] = set()
        if layout.has_lengths:
            roles = enumerate(role for role, _ in key)
            padded = {i for i, role in roles if role == PADDED and len({own[i].shape[1:] for own in parts}) > 1}
        may_be_checked = not self._independence.writer  # a check runs a step again
        with LOCK:
            if not may_be_checked:
                layout.front_padded = frozenset()
            check = self._padding_check if padded else self._independence
            if not padded <= layout.front_padded:
                return False
        rows = [call.rows for call in calls]
        size = self._size_for(sum(rows))
        arrays = layout.join_steps(key, parts, size, cohort)
        results = self._counted_run(batch, arrays, size)
        try:
            checked = layout.key_to_check(key, parts, arrays, results) if layout.has_lengths else key
            check.check(batch, checked, parts, arrays, results)
        except NotBatchable:
            if not padded:
                raise
            with LOCK:
                layout.stop_padding(padded)
                self._padding_check = _PaddingCheck(self._endpoint, layout, self._settings)
            return False
        self._share_out(key, calls, rows, arrays, results, bool(padded))
        for call in calls:
            call.batch_size = size
        return True

    def _run_apart(self, batch: Batch, calls: Sequence[Call]) -> None:
        """In the groups that the calls would form now that less is padded."""
        groups: dict[Key | None, list[Call]] = {}
        for call in calls:
            groups.setdefault(self._layout.classify(call.arrays)[1], []).append(call)
        for key, group in groups.items():
            self._answer_those_who_stay(batch, key, group, 1)

    def _share_out(
        self,
        key: Key,
        calls: Sequence[Call],
        rows: list[int],
        arrays: list[Array],
        results: list[Array],
        is_padded: bool,
    ) -> None:
        endpoint, layout = self._endpoint, self._layout
        requests: list[Request] = [call.args[0] for call in calls]
        state: dict[str, Sequence[Array]] = {}
        joined: dict[str, Joined] = {}
        for name, position in endpoint.produced.items():
            whole = results[position]
            is_shared = whole.nbytes >= FEWEST_SHARED_BYTES * len(calls)
            if not (is_padded or is_shared):
                state[name] = list(layout.share_out(whole, rows))
                continue
            own = [layout.own_state(position, whole, call.arrays, arrays) for call in calls]
            found = self._divide(endpoint.taken.get(name), whole, rows, own)
            state[name] = found.shares if is_shared else [share.copy() for share in found.shares]
            if is_shared:
                joined[name] = found
        # State that the step only reads, such as an encoder's output, stays joined too.
        for name in endpoint.carried.keys() & endpoint.taken.keys():
            index = endpoint.taken[name]
            whole = arrays[index]
            if key[index][0] != SHARED and len(calls) > 1 and whole.nbytes >= FEWEST_SHARED_BYTES * len(calls):
                own = [layout.after_padding(call.arrays[index], whole) for call in calls]
                joined[name] = self._divide(index, whole, rows, own)
                state[name] = joined[name].shares
        cohort = Cohort([request.sequence for request in requests], joined, endpoint.owner) if joined else None
        outputs = {
            name: list(layout.share_out(results[position], rows)) for name, position in endpoint.returned.items()
        }
        values = [
            (returned, endpoint.next_state(request, new), cohort)
            for request, returned, new in zip(requests, _each(outputs, len(calls)), _each(state, len(calls)))  # noqa: B905
        ]
        for call, value in zip(calls, values):  # noqa: B905  # strict= is slow
            call.value = value

    def _divide(self, index: int | None, whole: Array, rows: list[int], own: list[tuple[slice, ...]]) -> Joined:
        """`whole` is state for the input at `index`, and `own` says where in its rows each call's part of it lies."""
        padded = [whole[end - count : end] for count, end in zip(rows, itertools.accumulate(rows), strict=True)]
        pairs = list(zip(padded, own, strict=True))
        is_intact = all(self._layout.keeps_padding(index, *pair) for pair in pairs)
        return Joined([its_rows[part] for its_rows, part in pairs], whole if is_intact else None)


def _each(columns: "dict[str, Sequence[Array]] | dict[str, list[Array]]", count: int) -> list[dict[str, Array]]:
    """A dict for each of `count` calls, from a list of all calls' values for each name."""
    dicts: list[dict[str, Array]] = [{} for _ in range(count)]
    for name, values in columns.items():
        for own, value in zip(dicts, values):  # noqa: B905  # strict= is slow
            own[name] = value
    return dicts
