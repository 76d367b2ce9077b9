"""How the inputs of several calls are joined: which calls fit together, and where each one's rows lie."""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from aiotf._session.plan import Feed
from aiotf._values.convert import to_array
from aiotf._values.dtypes import Array, Shape, numpy_dtype
from aiotf.errors import InvalidArgumentError

# How one input of a call takes part in its batch. A key has one (role, detail) for each input.
JOINED, PADDED, SHARED = range(3)
Key = tuple[tuple[int, Hashable], ...]

# A larger shared input is the same only if it is the same array, since comparing it would cost more than it saves.
_MOST_BYTES_COMPARED = 1 << 16
# Padded calls share a batch if their sizes are within this ratio, or are both so small that padding costs nothing.
_SIZE_RATIO, _SMALL_SIZE = 1.25, 8


class Layout:
    """`shared`, `pad_values` and `defaults` go by an input's position. `outputs` has labels and static shapes."""

    def __init__(
        self,
        feeds: Sequence[Feed],
        outputs: Sequence[tuple[str, Shape]],
        shared: Collection[int],
        pad_values: Mapping[int, Any],
        defaults: Mapping[int, Array],
    ) -> None:
        self.outputs = outputs
        self._feeds = feeds
        self._shared = shared
        self._defaults = defaults
        self._pad_values = {index: self._pad_value(feeds[index], value) for index, value in pad_values.items()}
        # A graph may be optimized for its declared number of rows, so such an input is never joined.
        self._fixed = {index for index, feed in enumerate(feeds) if feed.shape and feed.shape[0] is not None}
        self._goes_by_shape = len(feeds) == 1 and not (shared or defaults)
        self._last: tuple[tuple[int, ...], tuple[int, Key | None]] = ((), (0, None))

    @staticmethod
    def _pad_value(feed: Feed, value: Any) -> Array:
        label = f"{feed.label}'s pad value"
        array = to_array(value, feed.dtype, label)
        if array.ndim:
            raise InvalidArgumentError(f"{label} must be a scalar.")
        return array

    def classify(self, arrays: Sequence[Array]) -> tuple[int, Key | None]:
        """A call's number of rows, and what it must have in common with its company. Without a key, it runs alone."""
        if not self._goes_by_shape:
            return self._classify(arrays)
        last, shape = self._last, arrays[0].shape
        if shape != last[0]:
            last = self._last = (shape, self._classify(arrays))
        return last[1]

    def _classify(self, arrays: Sequence[Array]) -> tuple[int, Key | None]:
        key: list[tuple[int, Hashable]] = []
        rows = None
        for index, array in enumerate(arrays):
            if index in self._shared or not array.ndim or array is self._defaults.get(index):
                # An id is unique for as long as it matters, since a waiting call holds its arrays.
                is_large = array.nbytes > _MOST_BYTES_COMPARED
                key.append((SHARED, (array.shape, id(array) if is_large else _contents(array))))
            elif index in self._fixed or rows not in (None, len(array)):
                return 0, None
            elif index in self._pad_values:
                rows = len(array)
                key.append((PADDED, tuple(map(_size_class, array.shape[1:]))))
            else:
                rows = len(array)
                key.append((JOINED, array.shape[1:]))
        return (rows, tuple(key)) if rows else (0, None)

    def row_bytes(self, key: Key, arrays: Sequence[Array]) -> int:
        """What one row of this call counts for against a batch's limit on bytes."""
        return sum([array.nbytes // len(array) for array in _by_row(key, arrays)])

    def join(self, key: Key, calls: Sequence[Sequence[Array]]) -> list[Array]:
        return [self.join_input(i, role, [arrays[i] for arrays in calls]) for i, (role, _) in enumerate(key)]

    def join_input(self, index: int, role: int, parts: Sequence[Array]) -> Array:
        if role == SHARED or len(parts) == 1:
            return parts[0]
        dtype = numpy_dtype(self._feeds[index].dtype)
        if role == JOINED:
            return np.concatenate(parts, dtype=dtype, casting="unsafe")
        widest = np.max([part.shape for part in parts], axis=0)[1:]
        padded = np.full((sum(map(len, parts)), *widest), self._pad_values[index], dtype)
        row = 0
        for part in parts:
            padded[row : row + len(part)][tuple(map(slice, part.shape))] = part
            row += len(part)
        return padded

    @staticmethod
    def share_out(result: Array, rows: Sequence[int]) -> Iterator[Array]:
        """Each call's rows of an output. They are copies, since a view would show all rows and keep them alive."""
        if len(rows) == len(result):
            return map(np.ndarray.copy, result[:, None])
        ends = list(itertools.accumulate(rows))
        return (result[end - count : end].copy() for count, end in zip(rows, ends, strict=True))

    @staticmethod
    def select(key: Key, arrays: Sequence[Array], rows: slice | Array) -> list[Array]:
        return [array if role == SHARED else array[rows] for array, (role, _) in zip(arrays, key, strict=True)]

    @staticmethod
    def rows_of(key: Key, arrays: Sequence[Array]) -> int:
        return len(next(_by_row(key, arrays)))

    @staticmethod
    def row_size(key: Key, arrays: Sequence[Array]) -> int:
        return sum(array[:1].size for array in _by_row(key, arrays))

    def single_rows(self, key: Key, calls: Sequence[Sequence[Array]]) -> list[tuple[Sequence[Array], int]]:
        """For each row of the calls' batch, the call that it comes from and its place there."""
        return [(arrays, row) for arrays in calls for row in range(self.rows_of(key, arrays))]

    def has_padding(self, key: Key, calls: Sequence[Sequence[Array]], joined: Sequence[Array]) -> bool:
        padded = [index for index in self._pad_values if key[index][0] == PADDED]
        return any(arrays[index].shape[1:] != joined[index].shape[1:] for index in padded for arrays in calls)

    def own_part(self, position: int, alone: Array, row: Sequence[Array], batch: Sequence[Array]) -> tuple[slice, ...]:
        """Where a row's own values lie in the output at `position` of a padded batch, which may keep the padding.

        `alone` is that output for the inputs `row`, and `batch` has the padded inputs.
        """
        return tuple(map(slice, alone.shape))

    @staticmethod
    def first_different_row(key: Key, arrays: Sequence[Array]) -> int:
        """The first that is not like row 0, or 0 if all are alike."""
        unlike = [(array != array[:1]).any(axis=tuple(range(1, array.ndim))) for array in _by_row(key, arrays)]
        return int(np.any(unlike, axis=0).argmax())

    @staticmethod
    def digest(key: Key, arrays: Sequence[Array]) -> int:
        return hash((key, *map(_contents, _by_row(key, arrays))))


def _by_row(key: Key, arrays: Sequence[Array]) -> Iterator[Array]:
    """The inputs that are not shared."""
    return (array for array, (role, _) in zip(arrays, key, strict=True) if role != SHARED)


def _contents(array: Array) -> Hashable:
    return tuple(array.flat) if array.dtype == object else (array.dtype.str, array.tobytes())


def _size_class(size: int) -> int:
    return math.ceil(math.log(max(size, _SMALL_SIZE) / _SMALL_SIZE, _SIZE_RATIO))
