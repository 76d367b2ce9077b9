"""Python and NumPy values as arrays for a given dtype, with every loss refused but rounding to a float."""

import functools
import itertools
import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from aiotf._util.messages import shape_text
from aiotf._values.dtypes import NUMPY_DTYPES, OPAQUE, Array, DType, Shape, as_dtype, numpy_dtype
from aiotf.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError

# Large arrays are checked in pieces of this many elements, so that the check makes no second copy.
_PIECE = 1 << 16
_EXACT_IN_FLOAT64 = 2**53
_MOST_AXES = 64
_TEXT_TYPES = frozenset({str, bytes})


def to_array(value: Any, dtype: DType, label: str) -> Array:
    """An array that is safe to cast to `dtype`. A large one is not cast yet: copying it out does that.

    Strings come as an object array of `bytes`. `label` starts the message of an error.
    """
    if type(value) is np.ndarray and value.dtype is NUMPY_DTYPES.get(dtype) and dtype is not DType.string:
        return value
    if dtype in OPAQUE:
        raise UnimplementedError(f"{label} is a {dtype} tensor, which is opaque and cannot be given a value.")
    if type(value).__name__ == "MaskedArray" and np.ma.is_masked(value):
        raise InvalidArgumentError(f"{label} has masked elements, and tensors have no mask. Use .filled().")
    try:
        return _to_strings(value, label) if dtype is DType.string else _to_numbers(value, dtype, label)
    except MemoryError:
        raise ResourceExhaustedError(f"{label} does not fit in memory.") from None


def natural_dtype(value: Any, label: str) -> DType:
    """The dtype of a value that nothing else gives one: an array's own, int32 for ints, float32 for floats."""
    if hasattr(value, "dtype") and isinstance(value.dtype, np.dtype):
        return as_dtype(value.dtype)
    if isinstance(value, (bytes, bytearray, str)):
        return DType.string
    leaf = value
    if isinstance(value, (list, tuple)) and value:
        first = natural_dtype(value[0], label)
        while isinstance(leaf, (list, tuple)) and leaf:
            leaf = leaf[0]
        if first is DType.string or hasattr(leaf, "dtype"):
            return first
    array = _as_array(value, label)
    if array.dtype.kind == "f" and isinstance(leaf, int) and _holds_only_ints(value, label):
        array = _to_numbers(value, DType.int64, label).astype(np.int64)
    if array.dtype.kind in "iu":
        fits = array.size == 0 or (array.min() >= -(2**31) and array.max() < 2**31)
        return DType.int32 if fits else as_dtype(array.dtype)
    if array.dtype.kind not in "bfc":
        raise InvalidArgumentError(f"{label} cannot be made a tensor: {reprlib.repr(value)}.")
    return DType.float32 if array.dtype == np.float64 else as_dtype(array.dtype)


def _holds_only_ints(value: Any, label: str) -> bool:
    """NumPy reads a list as float64 if some of its ints are signed and others unsigned, as those from 2**63 are."""
    return all(isinstance(item, (int, np.integer)) for item in _as_array(value, label, object).flat)


def check_shape(actual: tuple[int, ...], expected: Shape, label: str) -> None:
    if expected is None:
        return
    if len(actual) == len(expected) and all(want in (None, got) for got, want in zip(actual, expected, strict=True)):
        return
    one_row = len(actual) + 1 == len(expected) and expected[0] in (None, 1)
    hint = " For a single row, add the batch axis: wrap it in a list, or index it with [None]." if one_row else ""
    raise InvalidArgumentError(f"{label} has shape {shape_text(actual)}, but {shape_text(expected)} is expected.{hint}")


def _as_array(value: Any, label: str, dtype: type | None = None) -> Array:
    try:
        return np.asarray(value, dtype) if dtype or type(value) is not list else _from_list(value)
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidArgumentError(f"{label} is not a rectangular array: {error}") from None


def _from_list(rows: list[Any]) -> Array:
    """NumPy holds the GIL while it reads a list, so a long one is read in pieces."""
    row_size, row, depth = 1, rows[0] if rows else None, 0
    while type(row) is list and row and depth < _MOST_AXES:
        row_size, row, depth = row_size * len(row), row[0], depth + 1
    if row_size > _PIECE:
        return np.stack([_from_list(row) if type(row) is list else np.asarray(row) for row in rows])
    step = _PIECE // row_size
    if len(rows) > step:
        return np.concatenate([_from_list(rows[start : start + step]) for start in range(0, len(rows), step)])
    leaves: Iterable[Any] = rows
    for _ in range(depth):
        leaves = itertools.chain.from_iterable(leaves)
    # Given one long string, NumPy would make every element that wide.
    return np.asarray(rows, None if _TEXT_TYPES.isdisjoint(map(type, leaves)) else object)


def _to_strings(value: Any, label: str) -> Array:
    # Through objects, because NumPy's own string types drop trailing NULs.
    source = _as_array(_without_buffers(value), label, object)
    strings = np.empty(source.size, object)
    strings[:] = [item if type(item) is bytes else _to_bytes(item, label) for item in source.ravel().tolist()]
    return strings.reshape(source.shape)


def _without_buffers(value: Any, depth: int = 0) -> Any:
    """NumPy would read a bytearray as a row of numbers."""
    if isinstance(value, (list, tuple)) and depth <= _MOST_AXES:
        return [item if isinstance(item, (bytes, str)) else _without_buffers(item, depth + 1) for item in value]
    return bytes(value) if isinstance(value, (bytearray, memoryview)) else value


def _to_bytes(item: Any, label: str) -> bytes:
    if isinstance(item, np.ndarray) and item.ndim == 0:
        item = item.item()
    if isinstance(item, (bytes, bytearray, memoryview)):
        return bytes(item)
    if isinstance(item, (list, tuple, np.ndarray)):
        raise InvalidArgumentError(f"{label} is not a rectangular array: its rows differ in length.")
    if not isinstance(item, str):
        raise InvalidArgumentError(f"{label} must be string (str or bytes), but holds {reprlib.repr(item)}.")
    try:
        return item.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{label} holds text that cannot be encoded as UTF-8: {error}") from None


def _to_numbers(value: Any, dtype: DType, label: str) -> Array:
    target = numpy_dtype(dtype)
    array = _as_array(value, label)
    if array.dtype.names and len(array.dtype.names) == 1:
        array = array[array.dtype.names[0]]
    if array.size == 0:
        return np.empty(array.shape, target)
    kind = _kind(array.dtype)
    if kind == "O" or (kind == "f" and target.kind in "iu" and _may_hold_rounded_ints(value, array)):
        return _from_objects(_as_array(value, label, object), dtype, label)
    if kind not in "biufc":
        raise InvalidArgumentError(f"{label} must be {dtype}, but holds {reprlib.repr(array.flat[0].item())}.")
    if kind == "c" and target.kind != "c":
        if array.imag.any():
            raise _loss(label, array[array.imag != 0].flat[0].item(), dtype)
        array = array.real
    if _always_fits(array.dtype, target):
        return array
    if array.size <= _PIECE:
        return _checked_cast(array, dtype, label)
    for piece in np.nditer(array, flags=["external_loop", "buffered"], buffersize=_PIECE):
        _checked_cast(np.asarray(piece), dtype, label)
    return array


def _kind(dtype: "np.dtype[Any]") -> str:
    kind = dtype.kind
    return "f" if kind not in "biufc" and dtype.name == "bfloat16" else kind


def _may_hold_rounded_ints(value: Any, array: Array) -> bool:
    """NumPy reads a list as float64 if it mixes ints with floats, or huge ints with small ones."""
    return isinstance(value, (list, tuple)) and bool(np.abs(array.astype(np.float64)).max() >= _EXACT_IN_FLOAT64)


@functools.cache
def _always_fits(source: "np.dtype[Any]", target: "np.dtype[Any]") -> bool:
    return np.can_cast(source, target)


def cast_with_losses(array: Array, target: "np.dtype[Any]") -> tuple[Array, Array]:
    """The numbers as `target`, and a mask of those that it cannot hold. Rounding to a float is no loss."""
    with np.errstate(all="ignore"):
        cast = array.astype(target)
        if _kind(target) in "fc":
            lost = np.isinf(cast)
            return cast, lost & np.isfinite(array) if np.count_nonzero(lost) else lost
        lost = (cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))
        # Casting a float that is too large is undefined, and casting back may give the same float by chance.
        if array.dtype.kind == "f" and target.kind in "iu":
            lost |= array.astype(np.float64) >= float(np.iinfo(target).max + 1)
    return cast, lost


def _checked_cast(array: Array, dtype: DType, label: str) -> Array:
    if array.dtype.kind != _kind(array.dtype):
        array = array.astype(np.float32)
    cast, lost = cast_with_losses(array, numpy_dtype(dtype))
    if np.count_nonzero(lost):
        raise _loss(label, array[lost].flat[0].item(), dtype)
    return cast


def _from_objects(objects: Array, dtype: DType, label: str) -> Array:
    """Convert Python numbers one by one, since there may be no NumPy type that holds them all."""
    items = objects.ravel().tolist()
    for item in items:
        if not isinstance(item, (int, float, complex, np.number, np.bool_)):
            raise InvalidArgumentError(f"{label} must be {dtype}, but holds {reprlib.repr(item)}.")
    result = np.empty(objects.size, numpy_dtype(dtype))
    for index, item in enumerate(items):
        if isinstance(item, int) and not -(2**63) <= item < 2**64:
            if item.bit_length() > 1023 or _kind(result.dtype) not in "fc":
                raise _loss(label, item, dtype)
            item = float(item)
        result[index] = _to_numbers(item, dtype, label)[()]
    return result.reshape(objects.shape)


def _loss(label: str, item: Any, dtype: DType) -> InvalidArgumentError:
    huge = isinstance(item, int) and item.bit_length() > 1023
    shown = f"an integer of {item.bit_length()} bits" if huge else reprlib.repr(item)
    return InvalidArgumentError(f"{label} must be {dtype}, which cannot hold {shown} without loss.")
