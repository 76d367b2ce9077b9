"""Runs a signature on batches: as one call where that changes no answer, and otherwise a record at a time."""

import contextlib
import math
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from aiotf import DType, Error, Model, Signature, TensorSpec
from aiotf._model.optimize_loaded import optimize_loaded
from aiotf._scoring.binding import record_shape, takes_rows
from aiotf._scoring.records import Columns, RowBatch, join_alike
from aiotf._values.dtypes import Array

USUAL_BATCH_SIZE = 64
# Records of at most 512 numbers run 1,024 at a time. They are so cheap that batches of 64 would halve the speed.
_FEW_NUMBERS, _LARGE_BATCH_SIZE = 512, 1024
_CALLS_IN_FLIGHT = 16
_ROWS_IN_A_SAMPLE, _SINGLE_SAMPLES = 16, 3
_PARTS_OF_A_FAILED_CALL = 16
# When records run singly, an output counts as having a row for each if its first axis is 1 for the first 16 records.
# One record would not do: an output whose length depends on the values might have the length 1 by chance.
_RECORDS_TO_JUDGE_BY = 16

Answer = tuple[Sequence[int], Columns | Error]
_Run = tuple[RowBatch, Columns | Error]


def default_batch_size(signature: Signature) -> int:
    """Text, and a vector of integers, may be tokens, each of which becomes thousands of numbers inside the model."""
    numbers = 0
    for spec in *signature.inputs.values(), *signature.outputs.values():
        shape = record_shape(spec)
        if shape is None or None in shape or spec.dtype in (DType.string, DType.resource, DType.variant):
            return USUAL_BATCH_SIZE
        size = math.prod(size or 0 for size in shape)
        if size > 1 and spec.dtype.numpy.kind in "iu":
            return USUAL_BATCH_SIZE
        numbers += size
    return _LARGE_BATCH_SIZE if numbers <= _FEW_NUMBERS else USUAL_BATCH_SIZE


class Scorer:
    """`row_outputs` names the outputs whose first axis runs over the records, once that is known.

    With a `precision`, the model must have been loaded plain. It is optimized with the first records as samples.
    """

    def __init__(
        self, model: Model, signature: str, batch_size: int, pads: bool, row_outputs: list[str] | None, precision: Any
    ) -> None:
        self._model = model
        self._name = signature
        self._signature = model.signatures[signature]
        self._batch_size = batch_size
        self._pads = pads
        self._precision = precision
        self._writes_no_state = False  # It becomes true once the model has agreed to a batch.
        self.row_outputs = row_outputs

    async def calls_for(self, batches: Sequence[RowBatch], start: int) -> list[RowBatch]:
        """Each batch as it is, or else its records singly. With padding, the model forms the batches itself.

        They cover the records from `start` on. A batch that straddles it is kept whole, since floats depend on a
        batch's size.
        """
        if batches and self._precision:
            await self._optimize(batches)
        if batches and not self._writes_no_state:
            await self._can_batch(batches[0].only(slice(1)))
        if self._writes_no_state and not self._pads:
            batches = join_alike(batches, self._batch_size)
        calls: list[RowBatch] = []
        for batch in batches:
            if batch.rows[-1] >= start:
                is_whole = len(batch.rows) > 1 and not self._pads and await self._can_batch(batch)
                calls += [batch] if is_whole else batch.cut(1)
        # Checks are samples, so a batch that shows rows to mix also condemns those that passed before it.
        whole = next((call for call in calls if len(call.rows) > 1), None)
        if whole is not None and not await self._can_batch(whole.only(slice(1))):
            return [one for call in calls for one in call.cut(1)]
        return calls

    async def score(self, calls: Sequence[RowBatch]) -> AsyncGenerator[Answer, None]:
        """The answers in the records' order. Each output's first axis runs over them, and an error is for one."""
        due = sorted(row for call in calls for row in call.rows)
        given = 0
        early: dict[int, Columns | Error] = {}
        async with contextlib.aclosing(self._answers(calls)) as answers:
            async for rows, outputs in answers:
                if rows[-1] == due[given + len(rows) - 1]:
                    yield rows, outputs
                    given += len(rows)
                elif isinstance(outputs, Error):
                    early[rows[0]] = outputs
                else:
                    early.update((one.rows[0], one.columns) for one in RowBatch(rows, outputs).cut(1))
                while early and due[given] in early:
                    yield [due[given]], early.pop(due[given])
                    given += 1

    async def _answers(self, calls: Sequence[RowBatch]) -> AsyncGenerator[Answer, None]:
        if self.row_outputs is None and any(len(call.rows) > 1 for call in calls):
            self.row_outputs = list(self._signature.outputs)
        while calls and self.row_outputs is None:
            first, calls = calls[:_RECORDS_TO_JUDGE_BY], calls[_RECORDS_TO_JUDGE_BY:]
            judged = [answer async for answer in self._run(first)]
            self._judge_outputs(judged)
            for answer in judged:
                yield self._by_record(*answer)
        async with contextlib.aclosing(self._run(calls)) as answers:
            async for answer in answers:
                yield self._by_record(*answer)

    async def _optimize(self, batches: Sequence[RowBatch]) -> None:
        """Kernels are timed on the first sample, so that is a batch. Single records follow, in case it is refused."""
        first = batches[0].only(slice(_ROWS_IN_A_SAMPLE))
        singles = [one for batch in batches[:_SINGLE_SAMPLES] for one in batch.only(slice(_SINGLE_SAMPLES)).cut(1)]
        samples = [self._feeds(batch) for batch in (first, *singles[:_SINGLE_SAMPLES])]
        precision, self._precision = self._precision, None
        await optimize_loaded(self._model, self._name, samples, precision)

    async def _can_batch(self, batch: RowBatch) -> bool:
        specs = [self._signature.inputs[name] for name in batch.columns]
        if not specs or not all(spec.shape is None or spec.shape[:1] == (None,) for spec in specs):
            return False
        try:
            can_batch = await self._model.can_batch(self._feeds(batch), signature=self._name)
        except Error:
            return False  # run singly, the records will show which is at fault
        self._writes_no_state |= can_batch
        return can_batch

    async def _run(self, calls: Sequence[RowBatch]) -> AsyncGenerator[_Run, None]:
        # Calls that might write state must run in the file's order. With padding, `map` knows best how far to look.
        read_ahead = 1 if not self._writes_no_state else None if self._pads else _CALLS_IN_FLIGHT
        feeds = [self._feeds(call) for call in calls]
        async with self._model.map(feeds, signature=self._name, read_ahead=read_ahead, return_exceptions=True) as runs:
            for call in calls:
                outputs = await anext(runs)
                if isinstance(outputs, Exception) and not isinstance(outputs, Error):
                    raise outputs
                has_rows = isinstance(outputs, dict) and all(y.shape[:1] == (len(call.rows),) for y in outputs.values())
                if has_rows or len(call.rows) == 1:
                    yield call, outputs
                    continue
                size = math.ceil(len(call.rows) / _PARTS_OF_A_FAILED_CALL) if isinstance(outputs, Error) else 1
                async with contextlib.aclosing(self._run(call.cut(size))) as answers:  # These find the bad record.
                    async for answer in answers:
                        yield answer

    def _feeds(self, batch: RowBatch) -> Columns:
        return {name: _feed(column, self._signature.inputs[name]) for name, column in batch.columns.items()}

    def _judge_outputs(self, answers: Sequence[_Run]) -> None:
        results = [(call, outputs) for call, outputs in answers if not isinstance(outputs, Error)]
        if results:
            fed_rows = any(takes_rows(self._signature.inputs[name]) for name in results[0][0].columns)
            self.row_outputs = [
                name
                for name in self._signature.outputs
                if fed_rows and all(outputs[name].shape[:1] == (1,) for _, outputs in results)
            ]

    def _by_record(self, call: RowBatch, outputs: Columns | Error) -> Answer:
        """An output that has no row for the record is the record's as a whole."""
        if len(call.rows) > 1 or isinstance(outputs, Error):
            return call.rows, outputs
        rows = self.row_outputs or ()
        return call.rows, {name: y if name in rows and y.shape[:1] == (1,) else y[None] for name, y in outputs.items()}


def _feed(column: Array, spec: TensorSpec) -> Array:
    """A number or a flat vector takes the input's shape, if that is fixed and has as many elements."""
    shape = record_shape(spec) or ()
    sizes = [size for size in shape if size is not None]
    if column.ndim <= min(2, len(shape)) and len(sizes) == len(shape) and math.prod(sizes) == column[0, ...].size:
        column = column.reshape(len(column), *sizes)
    return column if takes_rows(spec) else column[0, ...]
