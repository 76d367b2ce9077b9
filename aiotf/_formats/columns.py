"""One view of the tables and columns of pandas, Polars and Arrow. A library is never imported here first:
whoever holds one of its tables has imported it already.
"""

import decimal
import itertools
import math
import sys
from typing import Any, Protocol

import numpy as np

from aiotf._values.dtypes import Array, DType

# A value for each row: in a list, if their shapes differ or some are left out.
Values = Array | list[Any]


class Column(Protocol):
    def first_null(self) -> int | None: ...

    def lengths(self) -> Array | None:
        """The length of each of its lists, or None if it holds single values."""

    def flatten(self) -> "Column":
        """The items of its lists, one after another."""

    def values(self) -> Any: ...


class Table:
    """Subclasses read one library's tables."""

    def __init__(self, frame: Any) -> None:
        self.frame = frame

    def names(self) -> list[Any]:
        return list(self.frame.columns)

    def column(self, name: Any) -> Column:
        raise NotImplementedError

    def rows(self, start: int, stop: int) -> "Table":
        return type(self)(self.frame.slice(start, stop - start))

    def snapshot(self) -> Any:
        """A table that keeps today's values if this one is assigned to."""
        return self.frame


def is_table(value: Any) -> bool:
    return _view_of(value) is not None


def as_table(value: Any) -> Table:
    view = _view_of(value)
    assert view is not None
    return view(value)


def _view_of(value: Any) -> type[Table] | None:
    for module, name, view in _KINDS:
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return view
    return None


class PandasTable(Table):
    def column(self, name: Any) -> Column:
        series = self.frame[name]
        if hasattr(series.dtype, "pyarrow_dtype"):
            return _ArrowColumn(series.array.__arrow_array__())
        return _PandasColumn(series.to_numpy())

    def rows(self, start: int, stop: int) -> Table:
        return PandasTable(self.frame.iloc[start:stop])

    def snapshot(self) -> Any:
        # From pandas 3 on, a write makes the copy, so the loop need not.
        return self.frame.copy(deep=int(sys.modules["pandas"].__version__.partition(".")[0]) < 3)


class _PolarsTable(Table):
    def column(self, name: Any) -> Column:
        return _PolarsColumn(self.frame[name])

    def snapshot(self) -> Any:
        return self.frame.clone()


class _ArrowTable(Table):
    def names(self) -> list[Any]:
        return list(self.frame.schema.names)

    def column(self, name: Any) -> Column:
        return _ArrowColumn(self.frame[name])


_KINDS: list[tuple[str, str, type[Table]]] = [
    ("pandas", "DataFrame", PandasTable),
    ("polars", "DataFrame", _PolarsTable),
    ("pyarrow", "Table", _ArrowTable),
    ("pyarrow", "RecordBatch", _ArrowTable),
]


class _PandasColumn:
    """A NumPy array. Its lists are Python objects in it, or its later axes."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def first_null(self) -> int | None:
        # NaN counts, since that is how pandas marks a missing number.
        return _first(sys.modules["pandas"].isna(self._array)) if self._array.ndim == 1 else None

    def lengths(self) -> Array | None:
        array = self._array
        if array.ndim > 1:
            return np.full(len(array), array.shape[1])
        if array.dtype != object or not len(array) or not _is_list(array[0]):
            return None
        return np.array([len(item) if _is_list(item) else -1 for item in array])

    def flatten(self) -> Column:
        array = self._array
        if array.ndim > 1:
            return _PandasColumn(array.reshape(len(array) * array.shape[1], *array.shape[2:]))
        first = array[0]
        if all(type(item) is np.ndarray and (item.dtype, item.shape) == (first.dtype, first.shape) for item in array):
            return _PandasColumn(np.concatenate(list(array)))
        return _PandasColumn(np.fromiter(itertools.chain.from_iterable(array), object))

    def values(self) -> Any:
        return self._array.tolist() if self._array.dtype == object else self._array  # a list is converted faster


class _PolarsColumn:
    def __init__(self, series: Any) -> None:
        self._series = series

    def first_null(self) -> int | None:
        return _first(self._series.is_null().to_numpy()) if self._series.null_count() else None

    def lengths(self) -> Array | None:
        polars, series = sys.modules["polars"], self._series
        if series.dtype == polars.Array:
            return np.full(len(series), series.dtype.size)
        return series.list.len().to_numpy() if series.dtype == polars.List else None

    def flatten(self) -> Column:
        lists = self._series.arr if self._series.dtype == sys.modules["polars"].Array else self._series.list
        return _PolarsColumn(lists.explode())

    def values(self) -> Any:
        series = self._series
        # NumPy would get a struct as a row of numbers, and has no type for the widest integers.
        is_plain = series.dtype.is_numeric() and "128" not in str(series.dtype)
        return series.to_numpy() if is_plain else series.to_list()


class _ArrowColumn:
    def __init__(self, array: Any) -> None:
        from aiotf._formats import arrow_cells

        self._array = arrow_cells.plain(array)
        self._holds_lists = arrow_cells.is_list(self._array.type)

    def first_null(self) -> int | None:
        return _first(self._array.is_null().to_numpy(zero_copy_only=False)) if self._array.null_count else None

    def lengths(self) -> Array | None:
        if hasattr(self._array.type, "list_size"):
            return np.full(len(self._array), self._array.type.list_size)
        return self._array.value_lengths().to_numpy() if self._holds_lists else None

    def flatten(self) -> Column:
        return _ArrowColumn(self._array.flatten())

    def values(self) -> Any:
        array, types = self._array, sys.modules["pyarrow"].types
        if types.is_map(array.type):  # Its pairs would pass for rows of two numbers.
            return [dict(pairs) for pairs in array.to_pylist()]
        is_plain = types.is_integer(array.type) or types.is_floating(array.type)
        return array.to_numpy() if is_plain else array.to_pylist()


def without_decimals(values: Any, dtype: DType) -> Any:
    """Each `Decimal` of a list or an array as a Python number. One that `dtype` cannot hold stays, to be refused."""

    def number(item: Any) -> Any:
        if type(item) is not decimal.Decimal:
            return item
        rounded = float(item) if not item.is_nan() else math.nan
        if dtype.numpy.kind not in "biu":
            return item if math.isinf(rounded) and item.is_finite() else rounded
        return int(item) if math.isfinite(rounded) and item == int(item) else item

    if isinstance(values, np.ndarray):
        return np.frompyfunc(number, 1, 1)(values) if values.dtype == object else values
    has_decimals = dtype is not DType.string and decimal.Decimal in map(type, values)
    return list(map(number, values)) if has_decimals else values


def _first(mask: Array) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def _is_list(item: Any) -> bool:
    return isinstance(item, (list, tuple)) or (isinstance(item, np.ndarray) and item.ndim > 0)
