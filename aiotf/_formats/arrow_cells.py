"""Reads columns of Arrow. Importing this needs pyarrow.

`plain` undoes Arrow's many layouts, for `Model.predict` and `aiotf predict` alike, so the two see the same values.
`convert` then gives those an input's type by the rules for files, in which text may spell a number.
"""

import decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aiotf._formats.columns import Values
from aiotf._formats.json_tensors import brief
from aiotf._values.convert import cast_with_losses
from aiotf._values.dtypes import Array, DType
from aiotf.errors import InvalidArgumentError

# Position -> what is wrong with that cell, as the end of a sentence about it.
Faults = dict[int, str]

EMPTY = "is empty"
_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_TRUTHS = {"true": 1, "false": 0}


def is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field") and not pa.types.is_map(kind)


def decoded(cells: Any) -> Any:
    """The same values and meaning, in one piece and in a layout that Arrow's functions take."""
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if pa.types.is_dictionary(cells.type):
        return decoded(cells.dictionary).take(cells.indices)
    if pa.types.is_run_end_encoded(cells.type):
        return decoded(pc.run_end_decode(cells))
    if pa.types.is_string_view(cells.type):
        return cells.cast(pa.large_string())
    return cells.cast(pa.large_binary()) if pa.types.is_binary_view(cells.type) else cells


def plain(cells: Any) -> Any:
    """Also replaces Arrow's own extension types by what they hold. A tensor becomes nested lists.

    An extension type that a Python library defines, such as Ray's tensors, stays: only `to_pylist` can read it.
    """
    cells = decoded(cells)
    if isinstance(cells, pa.FixedShapeTensorArray):
        return _nested_lists(cells)
    if isinstance(cells.type, pa.BaseExtensionType) and not isinstance(cells.type, pa.ExtensionType):
        return cells.storage.cast(pa.bool_()) if cells.type.extension_name == "arrow.bool8" else plain(cells.storage)
    return cells


def _nested_lists(tensors: Any) -> Any:
    shape, items = tensors.type.shape, tensors.storage.flatten()
    is_null = tensors.is_null().to_numpy(zero_copy_only=False)
    if not len(items):
        return tensors.storage
    order = tensors.type.permutation  # The order in which the stored axes are meant to be read.
    if order and order != sorted(order):
        places = np.arange(len(items)).reshape(-1, *shape).transpose(0, *[axis + 1 for axis in order])
        shape, items = places.shape[1:], items.take(places.ravel())
    for size in reversed(shape):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    # `flatten` left out the null tensors, so they are put back.
    return items.take(pa.array(np.cumsum(~is_null) - 1, mask=is_null)) if is_null.any() else items


def convert(cells: Any, dtype: DType) -> tuple[Values, Faults]:
    """A cell that is at fault gets an arbitrary value. Raises if no cell of this type could be converted."""
    cells = plain(cells)
    kind = cells.type
    values: Values
    faults: Faults = {}
    if is_list(kind):
        values, faults = _from_lists(cells, dtype)
    elif pa.types.is_nested(kind) or (dtype is not DType.string and not _may_hold_numbers(kind)):
        raise InvalidArgumentError(f"holds {kind}, which cannot feed {dtype}")
    elif dtype is DType.string:
        text = cells if "binary" in str(kind) else cells.cast(pa.large_string())
        values = text.cast(pa.large_binary()).fill_null(b"").to_numpy(zero_copy_only=False)
    elif is_text(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        values, faults = _parse(pc.utf8_trim_whitespace(cells.cast(pa.large_string()).fill_null("0")), dtype)
    else:
        filled = cells.fill_null(pa.scalar(0).cast(kind)) if cells.null_count else cells
        values, faults = _cast(filled.to_numpy(zero_copy_only=False), dtype)
    if cells.null_count:
        faults.update(dict.fromkeys(positions(cells.is_null()), EMPTY))
    return values, faults


def positions(mask: Any) -> list[int]:
    found: list[int] = pc.indices_nonzero(mask).to_pylist()
    return found


def _may_hold_numbers(kind: Any) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null
    return is_text(kind) or any(test(kind) for test in tests)


def _from_lists(cells: Any, dtype: DType) -> tuple[Values, Faults]:
    elements, inner_faults = convert(cells.flatten(), dtype)
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    ends = np.cumsum(lengths)
    faults = {int(np.searchsorted(ends, at, "right")): f"has an element that {why}" for at, why in inner_faults.items()}
    if isinstance(elements, np.ndarray) and len(lengths) and (lengths == lengths[0]).all():
        return elements.reshape(len(cells), lengths[0], *elements.shape[1:]), faults
    rows: list[Any] = [elements[end - length : end] for length, end in zip(lengths, ends, strict=True)]
    if isinstance(elements, list):
        for index, row in enumerate(rows):
            if len({part.shape for part in row}) > 1:
                faults[index], row = "is not rectangular: its rows differ in length", []
            rows[index] = np.stack(row) if row else np.empty((0, 0), dtype.numpy)
    return rows, faults


def _cast(numbers: Array, dtype: DType) -> tuple[Array, Faults]:
    """A float may be rounded, and nothing else may be lost."""
    if numbers.dtype == dtype.numpy:
        return numbers, {}
    values, lost = cast_with_losses(numbers, dtype.numpy)
    return values, {int(at): _cannot_hold(numbers[at].item(), dtype) for at in np.flatnonzero(lost)}


def _parse(texts: Any, dtype: DType) -> tuple[Array, Faults]:
    if dtype.numpy.kind in "biu":
        return _parse_whole(texts, dtype)
    faults = {}
    try:
        numbers = texts.cast(pa.float64())
    except pa.ArrowInvalid:
        valid = pc.match_substring_regex(texts, _NUMBER, ignore_case=True)
        faults = {at: _not_a_number(texts[at].as_py()) for at in positions(pc.invert(valid))}
        numbers = pc.if_else(valid, texts, "0").cast(pa.float64())
    with np.errstate(over="ignore"):
        values = numbers.to_numpy().astype(dtype.numpy)
    for at in np.flatnonzero(np.isinf(values)).tolist():
        if "inf" not in (text := texts[at].as_py()).lower():
            faults[at] = _cannot_hold(text, dtype)
    return values, faults


def _parse_whole(texts: Any, dtype: DType) -> tuple[Array, Faults]:
    """Arrow reads plain digits. The other spellings, such as 3.0 or true, are read once each, and exactly."""
    simple = pc.match_substring_regex(texts, r"^-?\d{1,18}$")
    values, faults = _cast(pc.if_else(simple, texts, "0").cast(pa.int64()).to_numpy(), dtype)
    rest = np.array(positions(pc.invert(simple)), int)
    if len(rest):
        spellings = texts.take(rest).dictionary_encode()
        valid = pc.match_substring_regex(spellings.dictionary, _NUMBER, ignore_case=True).to_pylist()
        read = [_whole(text, ok, dtype) for text, ok in zip(spellings.dictionary.to_pylist(), valid, strict=True)]
        which = spellings.indices.to_numpy()
        values = values.copy()
        values[rest] = np.array([0 if isinstance(number, str) else number for number in read], values.dtype)[which]
        is_fault = np.array([isinstance(number, str) for number in read])[which]
        faults.update((int(at), str(read[index])) for at, index in zip(rest[is_fault], which[is_fault], strict=True))
    return values, faults


def _whole(text: str, is_number: bool, dtype: DType) -> int | str:
    """The number, or its fault."""
    if dtype is DType.bool and text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    if not is_number:
        return _not_a_number(text, "true or false" if dtype is DType.bool else "a number")
    least, most = (0, 1) if dtype is DType.bool else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
    try:
        number = decimal.Decimal(text)
        if least <= number <= most and number == int(number):
            return int(number)
    except decimal.InvalidOperation:
        pass
    return _cannot_hold(text, dtype)


def _cannot_hold(value: Any, dtype: DType) -> str:
    return f"is {brief(value)}, which {dtype} cannot hold"


def _not_a_number(text: str, expected: str = "a number") -> str:
    return f"is {brief(text)}, which is not {expected}" if text else EMPTY
