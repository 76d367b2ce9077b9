"""What passes from a reader to the model, and from the model to a writer."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aiotf._values.dtypes import Array

# Arrays by name. Each one's first axis runs over the same records.
Columns = Mapping[str, Array]


class RowBatch(NamedTuple):
    """Records that have the same shapes, and so could run as one call."""

    rows: Sequence[int]  # their positions in the block, rising
    columns: Columns

    def only(self, part: slice) -> "RowBatch":
        return RowBatch(self.rows[part], {name: column[part] for name, column in self.columns.items()})

    def cut(self, size: int) -> list["RowBatch"]:
        return [self.only(slice(start, start + size)) for start in range(0, len(self.rows), size)]


@dataclass
class Block:
    """Consecutive records of the input. Each is either in a batch or among the errors."""

    unit: str  # with one of `places`, it tells a user where a record is: "line 3"
    places: Sequence[int | str]
    batches: list[RowBatch]
    errors: dict[int, str]
    kept: Mapping[str, Any]  # the fields of --keep, each a list or an Arrow array

    def __len__(self) -> int:
        return len(self.places)


class Chunk(NamedTuple):
    """A block that is not decoded yet, so that a resumed job passes over it cheaply."""

    size: int
    done: float | None  # the part of the input that has been read, if that is known
    decode: Callable[[], Block]


class Work(NamedTuple):
    """A block, with its place in the job."""

    block: Block
    start: int  # The records before this position were written by an earlier run.
    total: int | None  # An estimate of the records in the whole input.
    file: str
    is_one_of_many: bool  # If so, the output's column of errors names the file too.


@dataclass
class Results:
    """What to write for consecutive records."""

    size: int
    kept: Mapping[str, Any]
    outputs: list[Columns]  # together they hold, in order, the records that are not among the errors
    errors: dict[int, str]


@dataclass(frozen=True)
class ResultNames:
    """The names that every written record has."""

    kept: Sequence[str]
    outputs: Sequence[str]
    error: str | None

    @property
    def all(self) -> list[str]:
        return [*self.kept, *self.outputs, *([self.error] if self.error else [])]


def stack_neighbours(records: Iterable[tuple[int, Columns]], size: int) -> list[RowBatch]:
    """Takes each record's position and inputs. Only neighbours share a batch, so runs keep the file's order."""
    batches = []
    for _, alike in itertools.groupby(records, lambda record: {name: x.shape for name, x in record[1].items()}):
        while group := dict(itertools.islice(alike, size)):  # Each slice goes on where the last one ended.
            inputs = list(group.values())
            batches.append(RowBatch(list(group), {name: np.stack([x[name] for x in inputs]) for name in inputs[0]}))
    return batches


def join_alike(batches: Sequence[RowBatch], size: int) -> Sequence[RowBatch]:
    """Makes full batches of records that have the same shapes, neighbours or not."""
    by_shapes: dict[frozenset[tuple[str, tuple[int, ...]]], list[RowBatch]] = {}
    for batch in batches:
        by_shapes.setdefault(frozenset((name, x.shape[1:]) for name, x in batch.columns.items()), []).append(batch)
    if len(by_shapes) <= 1:
        return batches
    joined = []
    for alike in by_shapes.values():
        columns = {name: np.concatenate([batch.columns[name] for batch in alike]) for name in alike[0].columns}
        joined += RowBatch([row for batch in alike for row in batch.rows], columns).cut(size)
    return sorted(joined, key=lambda batch: batch.rows[0])
