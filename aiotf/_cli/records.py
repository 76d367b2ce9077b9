"""Consecutive records of an input file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Columns = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Records:
    """Each column's first axis runs over the records. `done` is the part of the file read so far, if that is known."""

    columns: Columns
    unit: str  # what `numbers` count: "line" or "row"
    numbers: Sequence[int]
    done: float | None

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, part: slice) -> "Records":
        columns = {name: column[part] for name, column in self.columns.items()}
        return Records(columns, self.unit, self.numbers[part], self.done)

    def singly(self) -> Iterator["Records"]:
        return (self[index : index + 1] for index in range(len(self)))
