"""Makes blocks of records that come one at a time, each with fields of its own."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiotf import Error
from aiotf._formats.json_tensors import brief, decode_tensor
from aiotf._scoring.binding import FieldBinder, Slot, find, require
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


class FieldReader(NamedTuple):
    binder: FieldBinder
    unit: str
    # Fills the dict with the fields of a record. What it has put there before it raises is still kept.
    parse: Callable[[Stored, dict[str, Any]], None]
    has_flat_lists: bool = False  # a single value may stand for a list of one

    def chunks(self, records: Iterator[Stored | None], done: Callable[[], float | None]) -> Iterator[Chunk]:
        """None among `records` says that the next may be long in coming."""
        is_first = True
        for group in _groups(records, self.binder.batch_size):
            yield Chunk(len(group), done(), functools.partial(self._decode, group, is_first))
            is_first = False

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
                    names, values = tuple(fields), list(fields.values())
                    for name, column in kept.items():
                        if (index := find(name, names)) is not None:
                            column[row] = _keepable(name, values[index])
                if is_first:
                    seen.update(dict.fromkeys(names))
                binding = binder.bind(names)
                arrays = {
                    slot.name: self._value(slot, names, values)
                    for slot in binding.slots
                    if not (slot.may_be_empty and all(values[index] is None for index in slot.fields))
                }
                records.append((row, binder.inputs_of(binding, arrays)))
            except Error as error:
                errors[row] = str(error)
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


def _tensor(slot: Slot, name: str, value: Any) -> Array:
    label = f"The input {name!r}" if name == slot.name else f"The field {brief(name)}"
    return decode_tensor(value, slot.dtype, label)


def _keepable(name: str, value: Any) -> Any:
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
