"""Runs a signature on records: in batches if its inputs and outputs have a row for each, and otherwise singly."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import NDArray

from aiotf import Error, Model, TensorSpec
from aiotf._cli.records import Columns, Records

_BATCHES_IN_FLIGHT = 4


class Scorer:
    """`deliver` gets records and their outputs, in order. Each output's first axis runs over those records."""

    def __init__(self, model: Model, signature: str, label: str, deliver: Callable[[Records, Columns], None]) -> None:
        self._model = model
        self._name = signature
        self._signature = model.signatures[signature]
        self._label = label
        self._deliver = deliver
        self._row_outputs: set[str] | None = None

    async def score(self, batches: Iterator[Records]) -> None:
        first = next(batches, None)
        if first is None:
            return
        # One record alone shows which outputs follow the batch. In a larger one, an axis might match by chance.
        await self._score_singly(first[:1])
        rest = itertools.chain([first[1:]] if len(first) > 1 else [], batches)
        if self._row_outputs == set(self._signature.outputs) and self._can_join(first):
            await self._score_batches(rest)
        else:
            for records in rest:
                await self._score_singly(records)

    async def _score_batches(self, batches: Iterator[Records]) -> None:
        in_flight: deque[Records] = deque()

        def feeds() -> Iterator[Columns]:
            for batch in batches:
                for records in [batch] if self._can_join(batch) else batch.singly():
                    in_flight.append(records)
                    yield self._feeds(records)

        calls = self._model.map(feeds(), signature=self._name, read_ahead=_BATCHES_IN_FLIGHT, return_exceptions=True)
        async with calls as results:
            async for outputs in results:
                records = in_flight.popleft()
                if isinstance(outputs, dict) and all(array.shape[:1] == (len(records),) for array in outputs.values()):
                    self._deliver(records, outputs)
                else:
                    await self._score_singly(records)  # finds the record at fault, if there is one

    async def _score_singly(self, records: Records) -> None:
        for record in records.singly():
            try:
                outputs = await self._model.predict(self._feeds(record), signature=self._name)
            except Error as error:
                raise type(error)(f"{self._label}, {record.unit} {record.numbers[0]}: {error}") from None
            one_row = {name for name, array in outputs.items() if array.shape[:1] == (1,)}
            if self._row_outputs is None:
                fed_rows = any(_takes_rows(self._signature.inputs[name]) for name in record.columns)
                self._row_outputs = one_row if fed_rows else set()
            rows = one_row & self._row_outputs
            self._deliver(record, {name: array if name in rows else array[None] for name, array in outputs.items()})

    def _can_join(self, records: Records) -> bool:
        specs = [self._signature.inputs[name] for name in records.columns]
        return all(spec.shape is None or spec.shape[:1] == (None,) for spec in specs)

    def _feeds(self, records: Records) -> Columns:
        return {name: _feed(column, self._signature.inputs[name]) for name, column in records.columns.items()}


def _takes_rows(spec: TensorSpec) -> bool:
    return spec.shape is None or spec.shape[:1] in ((None,), (1,))


def _feed(column: NDArray[Any], spec: TensorSpec) -> NDArray[Any]:
    if not _takes_rows(spec):
        return column[0, ...]  # such records run singly, and each is the whole input
    if column.ndim == 1 and spec.shape is not None and spec.shape[1:] == (1,):
        return column[:, None]
    return column
