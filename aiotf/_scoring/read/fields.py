"""Makes blocks of records that come one at a time, each with fields of its own."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aiotf import DType, Error
from aiotf._formats.json_tensors import brief, decode_tensor
from aiotf._scoring.binding import FieldBinder, Slot, find, folded, require
from aiotf._scoring.read.source import ENCODING_ADVICE, PARTITIONS_UNSEEN, UNDECODED, InputFile
from aiotf._scoring.records import Block, Chunk, stack_neighbours
from aiotf._values.dtypes import Array
from aiotf.errors import InvalidArgumentError

_BLOCK_RECORDS = 2048
_BLOCK_BYTES = 16 << 20


class Stored(NamedTuple):
    """A record as the file has it."""

    place: int | str
    size: int  # in bytes
    content: Any


@dataclass(frozen=True)
class _FolderValue:
    """The value of a partition column. A folder's name has no type, so it feeds text and numbers alike."""

    value: int | str


@dataclass
class FieldReader:
    source: InputFile
    binder: FieldBinder
    unit: str
    # Fills the dict with the fields of a record. What it has put there before it raises is still kept.
    parse: Callable[[Stored, dict[str, Any]], None]
    has_flat_lists: bool = False  # a single value may stand for a list of one

    def __post_init__(self) -> None:
        self._partition = {key: value for key, value in self.source.part.partition.items() if self.binder.wants(key)}
        self._absent: list[str] | None = None  # The optional inputs or features that no record has had so far.

    def chunks(self, records: Iterator[Stored | None], done: Callable[[], float | None]) -> Iterator[Chunk]:
        """None among `records` says that the next may be long in coming."""
        is_first = self.source.is_first
        for group in _groups(records, self.binder.batch_size):
            yield Chunk(len(group), done(), functools.partial(self._decode, group, is_first))
            is_first = False
        self.source.notices.absent(self.source.part.label, self._absent or ())

    @property
    def has_decoded(self) -> bool:
        return self._absent is not None

    def _add_partition(self, fields: dict[str, Any]) -> None:
        own = set(map(folded, fields))
        for key, value in self._partition.items():
            if folded(key) not in own:
                fields[key] = value if value is None else _FolderValue(value)
                self.source.notices.correction = PARTITIONS_UNSEEN

    def _decode(self, group: Sequence[Stored], is_first: bool) -> Block:
        binder = self.binder
        records, errors = [], {}
        kept: dict[str, list[Any]] = {name: [None] * len(group) for name in binder.keep}
        seen: dict[str, None] = {}
        for row, stored in enumerate(group):
            fields: dict[str, Any] = {}
            try:
                try:
                    self.parse(stored, fields)
                finally:
                    if self._partition:
                        self._add_partition(fields)
                    names, values = tuple(fields), list(fields.values())
                    for name, column in kept.items():
                        if (index := find(name, names)) is not None:
                            column[row] = _keepable(name, values[index])
                if is_first:
                    seen.update(dict.fromkeys(names))
                binding = binder.bind(names)
                if self._absent is None:
                    self._absent = binding.absent
                elif self._absent and self._absent is not binding.absent:
                    self._absent = [name for name in self._absent if name in binding.absent]
                arrays = {
                    slot.name: self._value(slot, names, values)
                    for slot in binding.slots
                    if not (slot.may_be_empty and all(values[index] is None for index in slot.fields))
                }
                records.append((row, binder.inputs_of(binding, arrays)))
            except Error as error:
                is_undecoded = type(stored.content) is str and UNDECODED.search(stored.content)
                errors[row] = f"{error} {ENCODING_ADVICE}" if is_undecoded else str(error)
        # One record may lack a field to keep, but if all the first ones do, its name is mistyped.
        for name, column in kept.items():
            if records and is_first and all(value is None for value in column):
                require(name, list(seen), "--keep")
        places = [stored.place for stored in group]
        return Block(self.unit, places, stack_neighbours(records, binder.batch_size), errors, kept)

    def _value(self, slot: Slot, names: Sequence[str], values: Sequence[Any]) -> Array:
        if len(slot.fields) > 1:
            return np.concatenate([_tensor(slot, names[index], values[index]).ravel() for index in slot.fields])
        array = _tensor(slot, names[slot.fields[0]], values[slot.fields[0]])
        return np.atleast_1d(array) if self.has_flat_lists and slot.shape else array


def folder_value(value: int | str, dtype: DType) -> Any:
    """A partition column's value as JSON would give it for that type, or as text if it is none of that type."""
    text = str(value)
    if dtype is not DType.string:
        for parse in int, float, {"true": True, "false": False}.__getitem__:
            with contextlib.suppress(ValueError, KeyError):
                return parse(text.lower())
    return text


def _tensor(slot: Slot, name: str, value: Any) -> Array:
    label = f"The input {name!r}" if name == slot.name else f"The field {brief(name)}"
    return decode_tensor(
        folder_value(value.value, slot.dtype) if type(value) is _FolderValue else value, slot.dtype, label
    )


def _keepable(name: str, value: Any) -> Any:
    if type(value) is _FolderValue:
        return value.value
    try:
        if isinstance(value, str):
            value.encode()
        elif isinstance(value, (list, dict)):
            json.dumps(value, ensure_ascii=False, default=repr).encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"The field {brief(name)} is not valid UTF-8.") from None
    return value


def _groups(records: Iterator[Stored | None], batch_size: int) -> Iterator[list[Stored]]:
    """If reading fails, the records before that are still given."""
    group: list[Stored] = []
    size = 0
    try:
        for record in records:
            if record is not None:
                group.append(record)
                size += record.size
            is_full = len(group) % batch_size == 0 and (len(group) >= _BLOCK_RECORDS or size >= _BLOCK_BYTES)
            if group and (is_full or record is None):
                yield group
                group, size = [], 0
    except Exception:
        if group:
            yield group
        raise
    if group:
        yield group
