"""Copies of the inputs that `map` reads ahead. A source may refill one buffer or dict for each of its items."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from aiotf._formats.columns import as_table, is_table
from aiotf._values.dtypes import Array

# Copying 4 MB holds the loop for about a millisecond. A larger array is used where it lies.
MOST_BYTES_COPIED = 1 << 22


def snapshot(value: Any, arrays: list[Array]) -> Any:
    """A copy of `value` that the source cannot change. The arrays in `value` are added to `arrays`."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        if value.nbytes <= MOST_BYTES_COPIED:
            return value.copy()
    elif isinstance(value, Mapping):
        return {name: snapshot(item, arrays) for name, item in value.items()}
    elif isinstance(value, (list, tuple)):
        flat = not value or isinstance(value[0], (int, float, str, bytes))
        return list(value) if flat else [snapshot(item, arrays) for item in value]
    elif isinstance(value, bytearray):
        return bytearray(value)
    elif is_table(value):
        return as_table(value).snapshot()
    return value


def is_unchanged(value: Any, copy: Any) -> bool:
    """Whether `value` still holds what it did when `snapshot` made `copy` of it. Of a table, that is not known."""
    if value is copy:
        return True
    if isinstance(copy, np.ndarray):
        return isinstance(value, np.ndarray) and value.shape == copy.shape and value.tobytes() == copy.tobytes()
    if isinstance(copy, dict) and isinstance(value, Mapping):
        return value.keys() == copy.keys() and all(is_unchanged(value[name], copy[name]) for name in copy)
    if isinstance(copy, list) and isinstance(value, (list, tuple)):
        return len(value) == len(copy) and all(map(is_unchanged, value, copy))
    return isinstance(copy, bytearray) and isinstance(value, bytearray) and value == copy
