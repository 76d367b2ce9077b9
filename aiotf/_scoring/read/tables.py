"""Makes a block of rows of a table, a column at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aiotf import DType, Error
from aiotf._formats import arrow_cells as cells
from aiotf._formats.columns import Values
from aiotf._formats.json_tensors import brief, decode_tensor
from aiotf._scoring.binding import FieldBinder, Slot, folded, require
from aiotf._scoring.read.lines import parse_json
from aiotf._scoring.read.source import PARTITIONS_UNSEEN, InputFile
from aiotf._scoring.records import Block
from aiotf.errors import InvalidArgumentError

# Rewrites cells of text so that Arrow can parse them as numbers of that type, and gives the faults of some.
Respell = Callable[[Any, DType], tuple[Any, cells.Faults]]


class TableReader:
    """Raises if a column that the job needs is neither among `names` nor in the file's partition."""

    def __init__(
        self, binder: FieldBinder, names: Sequence[str], source: InputFile, uses_partition: bool = True
    ) -> None:
        own = {folded(name) for name in names}
        partition = source.part.partition.items() if uses_partition else ()
        added = {key: value for key, value in partition if folded(key) not in own}
        self.names, self._all_names = names, (*names, *added)
        self._binder, self._source = binder, source
        self._binding = binder.bind(self._all_names)
        self._kept = {name: require(name, self._all_names, "--keep") for name in binder.keep}
        slots = self._binding.slots
        used = sorted({*self._kept.values(), *(index for slot in slots for index in slot.fields)})
        self._constants = {index: added[self._all_names[index]] for index in used if index >= len(names)}
        self.used = [index for index in used if index < len(names)]
        self.dtypes = {slot.dtype for slot in slots}
        numeric = {index for slot in slots if slot.dtype is not DType.string for index in slot.fields}
        self.number_columns = sorted(numeric.intersection(self.used))

    def announce(self) -> None:
        """Tells the job's notices how the columns are bound. Call it once this reader is the one that will be used."""
        self._source.notices.absent(self._source.part.label, self._binding.absent)
        if self._constants:
            self._source.notices.correction = PARTITIONS_UNSEEN

    def block(
        self, columns: Mapping[int, Any], numbers: Sequence[int], errors: dict[int, str], respell: Respell | None = None
    ) -> Block:
        """Takes an Arrow array for each of `used`. `errors` holds the rows that are already known to be bad."""
        columns = {**columns, **{index: pa.repeat(value, len(numbers)) for index, value in self._constants.items()}}
        values = {slot.name: self._fill(slot, columns, errors, respell) for slot in self._binding.slots}
        kept = {name: cells.decoded(columns[index]) for name, index in self._kept.items()}
        return Block("row", numbers, self._binder.batches(self._binding, values, len(numbers), errors), errors, kept)

    def _fill(self, slot: Slot, columns: Mapping[int, Any], errors: dict[int, str], respell: Respell | None) -> Values:
        arrays = [cells.plain(columns[index]) for index in slot.fields]
        names = [self._all_names[index] for index in slot.fields]
        count = len(arrays[0])
        if len(arrays) == 1 and _holds_json(arrays[0], slot):
            return _from_json(arrays[0], slot, names[0], errors)
        # Many columns of one type are converted as one, since a call costs more than a short column does.
        is_uniform = not cells.is_list(arrays[0].type) and all(array.type == arrays[0].type for array in arrays)
        parts, empty = [], set()
        for first, array in enumerate([pa.concat_arrays(arrays)] if is_uniform else arrays):
            misspelt: cells.Faults = {}
            if respell and slot.dtype is not DType.string and cells.is_text(array.type):
                array, misspelt = respell(array, slot.dtype)
            try:
                part, faults = cells.convert(array, slot.dtype)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"The column {brief(names[first])} {error}.") from None
            except pa.ArrowException as error:
                raise InvalidArgumentError(f"The column {brief(names[first])} cannot be read: {error}") from None
            parts.append(part)
            for at, fault in sorted((faults | misspelt).items()):
                if fault == cells.EMPTY and slot.may_be_empty and len(arrays) == 1:
                    empty.add(at)
                else:
                    errors.setdefault(at % count, f"The column {brief(names[first + at // count])} {fault}.")
        if len(arrays) == 1:
            return [None if row in empty else _row(parts[0], row) for row in range(count)] if empty else parts[0]
        if is_uniform:
            return np.ascontiguousarray(np.reshape(parts[0], (len(arrays), count)).T)
        if all(isinstance(part, np.ndarray) for part in parts):
            return np.concatenate([np.reshape(part, (count, -1)) for part in parts], axis=1)
        return [np.concatenate([_row(part, row).ravel() for part in parts]) for row in range(count)]


def _row(column: Values, row: int) -> Any:
    return column[row, ...] if isinstance(column, np.ndarray) else column[row]


def _holds_json(array: Any, slot: Slot) -> bool:
    """A cell of text can give a whole vector, as "[1, 2, 3]"."""
    if not cells.is_text(array.type) or (slot.shape is not None and set(slot.shape) <= {1}):
        return False
    if slot.dtype is DType.string:
        return slot.shape is not None
    return bool(pc.any(pc.match_substring_regex(array, r"^\s*\[")).as_py())


def _from_json(array: Any, slot: Slot, name: str, errors: dict[int, str]) -> Values:
    label = f"The column {brief(name)}"
    values: list[Any] = [None] * len(array)
    for row, text in enumerate(array.to_pylist()):
        try:
            if text and not text.isspace():
                value = parse_json(text, f"{label} must hold a list in JSON, such as [1, 2].")
                values[row] = decode_tensor(value, slot.dtype, label)
            elif not slot.may_be_empty:
                raise InvalidArgumentError(f"{label} {cells.EMPTY}.")
        except Error as error:
            errors.setdefault(row, str(error))
    return values
