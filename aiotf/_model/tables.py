"""Tables as inputs: their columns are matched to a signature's inputs by name. Workers do the reading."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aiotf._formats.columns import Column, PandasTable, Table, as_table, is_table, without_decimals
from aiotf._formats.specs import Spec
from aiotf._util.messages import listing, shape_text, suggestion
from aiotf._values.convert import check_shape, to_array
from aiotf._values.dtypes import Array, Shape
from aiotf.errors import InvalidArgumentError

_ROWS_A_BLOCK = 128


def is_tabular(value: Any) -> bool:
    """Whether it is a table, or one of `table_rows`."""
    return isinstance(value, _Row) or is_table(value)


def table_inputs(value: Any, specs: Mapping[str, Spec], bare_name: str | None) -> dict[str, Array]:
    if isinstance(value, _Row):
        return value.block.row_inputs(value.index, specs, bare_name)
    return _read(as_table(value), 0, specs, bare_name)


def table_rows(value: Any) -> Iterator[Any]:
    """Each row of a table, as the inputs of a call."""
    count = len(value)
    table = as_table(value).rows(0, count)  # a new object, since the caller may add columns to theirs meanwhile
    blocks = (_Block(table, start, min(start + _ROWS_A_BLOCK, count)) for start in range(0, count, _ROWS_A_BLOCK))
    return (_Row(block, index) for block in blocks for index in range(block.start, block.stop))


def as_users_item(item: Any) -> Any:
    """One of `table_rows` as a table of one row, in its own library. Anything else as it is."""
    return item.block.table.rows(item.index, item.index + 1).frame if isinstance(item, _Row) else item


class _Block:
    """Rows that are read together, since reading one costs a library nearly as much as reading a hundred."""

    def __init__(self, table: Table, start: int, stop: int) -> None:
        self.start, self.stop = start, stop
        self.table = table
        # The specs that the rows were last read for, and their inputs, or None if they cannot be read together.
        # It needs no lock: two workers that race only read the rows twice.
        self._read: tuple[object, dict[str, Array] | None] = (None, None)

    def row_inputs(self, index: int, specs: Mapping[str, Spec], bare_name: str | None) -> dict[str, Array]:
        read_for, inputs = self._read
        if read_for is not specs:
            try:
                inputs = _read(self.table.rows(self.start, self.stop), self.start, specs, bare_name)
            except InvalidArgumentError:
                inputs = None
            self._read = specs, inputs
        if inputs is None:  # a bad row must fail alone, and lists of uneven length are fine one at a time
            return _read(self.table.rows(index, index + 1), index, specs, bare_name)
        at = index - self.start
        return {name: array[at : at + 1] for name, array in inputs.items()}


class _Row:
    __slots__ = ("block", "index")

    def __init__(self, block: _Block, index: int) -> None:
        self.block, self.index = block, index


def _read(table: Table, first_row: int, specs: Mapping[str, Spec], bare_name: str | None) -> dict[str, Array]:
    names = table.names()
    if repeated := [name for name in specs if names.count(name) > 1]:
        raise InvalidArgumentError(f"The table has more than one column {listing(repeated)}.")
    columns = {name: table.column(name) for name in specs if name in names}
    if bare_name is not None and _may_be_matrix(table, columns.get(bare_name), specs[bare_name].shape):
        return {bare_name: _read_matrix(table, first_row, bare_name, specs[bare_name])}
    if missing := [name for name, spec in specs.items() if name not in columns and spec.default is None]:
        raise InvalidArgumentError(_lacks(missing, names))
    if specs and not columns:
        raise InvalidArgumentError(_lacks(list(specs), names))
    count = len(table.frame)
    return {name: _read_column(column, name, first_row, count, specs[name]) for name, column in columns.items()}


def _read_column(column: Column, name: str, first_row: int, count: int, spec: Spec) -> Array:
    label, shape = f"The column {name!r}", [count]

    def row_of(item: int) -> int:
        return first_row + item // math.prod(shape[1:])

    while math.prod(shape):
        if (null := column.first_null()) is not None:
            raise _null(name, row_of(null))
        if (lengths := column.lengths()) is None:
            break
        if len(uneven := np.flatnonzero(lengths != lengths[0])):
            other = lengths[uneven[0]]
            raise InvalidArgumentError(
                f"{label} has a list of {lengths[0]} in row {first_row}, but {'no list' if other < 0 else other} in "
                f"row {row_of(int(uneven[0]))}. Pad the lists, or use map(), which makes a call of each row."
            )
        shape.append(int(lengths[0]))
        column = column.flatten()
    if not count and spec.shape:
        shape += [size or 0 for size in spec.shape[1:]]
    elif len(shape) == 1 and spec.shape is not None and spec.shape[1:] == (1,):
        shape.append(1)
    items = to_array(without_decimals(column.values(), spec.dtype) if math.prod(shape) else [], spec.dtype, label)
    return items.reshape(*shape, *items.shape[1:])


def _may_be_matrix(table: Table, column: Column | None, shape: Shape) -> bool:
    """Whether a signature's only input takes the whole table as a matrix, since no column of its name fits it."""
    if shape is None:
        return column is None
    if len(shape) != 2 or shape[1] not in (None, len(table.names())):
        return False
    return column is None or (shape[1] != 1 and column.first_null() is None and column.lengths() is None)


def _read_matrix(table: Table, first_row: int, name: str, spec: Spec) -> Array:
    if not isinstance(table, PandasTable):  # pandas' null is NaN, which in a matrix is a number like any other
        for other in table.names():
            if (null := table.column(other).first_null()) is not None:
                raise _null(other, first_row + null)
    try:
        array = to_array(without_decimals(np.asarray(table.frame), spec.dtype), spec.dtype, "the whole table")
        check_shape(array.shape, spec.shape, "the whole table")
    except (ValueError, TypeError) as error:
        wanted = "any shape" if spec.shape is None else shape_text(spec.shape)
        cause = f"The column {name!r} is not of {wanted}." if name in table.names() else _lacks([name], table.names())
        raise InvalidArgumentError(f"{cause} To stand for that input, {error}") from None
    return array


def _lacks(missing: list[str], names: list[Any]) -> str:
    hint = suggestion(missing[0], [name for name in names if isinstance(name, str)])
    return f"The table has no column {listing(missing)}.{hint} Its columns are {listing(names)}."


def _null(name: str, row: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"The column {name!r} has a null in row {row}, counting from 0. Fill it or drop the row."
    )
