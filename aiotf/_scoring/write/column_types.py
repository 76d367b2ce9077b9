"""One Arrow type for a column whose type differs between the pieces of a job."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aiotf._formats.arrow_cells import is_list
from aiotf._scoring.write.lines import spelled_out, to_json, values_of


def for_output(kinds: Sequence[Any]) -> Any:
    """An output's pieces differ only in how many axes they have, and in whether their strings are UTF-8."""
    leaves = set()
    for kind in kinds:
        while pa.types.is_list(kind):
            kind = kind.value_type
        leaves.add(kind)
    common = pa.binary() if pa.binary() in leaves else leaves.pop()
    for _ in range(max(map(_depth, kinds))):
        common = pa.list_(common)
    return common


def for_kept(kinds: Sequence[Any], pieces: Callable[[], Iterator[Any]]) -> Any:
    """The first type that holds every value of the `pieces` exactly. If there is none, the column becomes text."""
    has_floats = any(map(pa.types.is_floating, kinds))
    are_numbers = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds)
    has_integers = are_numbers and any(map(pa.types.is_integer, kinds))
    # One NaN makes pandas store a part's integers as floats, and they are integers still.
    candidates = [pa.int64()] if has_integers and has_floats else []
    if not (has_floats and any(map(pa.types.is_decimal, kinds))):  # Arrow would round the decimals without a word.
        with contextlib.suppress(pa.ArrowException):
            schemas = [pa.schema({"column": kind}) for kind in kinds]
            candidates.append(pa.unify_schemas(schemas, promote_options="permissive").field(0).type)
    for candidate in [*candidates, pa.uint64()] if has_integers else candidates:
        with contextlib.suppress(pa.ArrowException):
            for piece in pieces():
                cast(piece, candidate)
            return candidate
    return pa.string()


def cast(column: Any, kind: Any) -> Any:
    """Raises if a value would change. Among integers, NaN becomes null."""
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    if pa.types.is_string(kind):
        return as_text(column)
    if pa.types.is_floating(column.type) and pa.types.is_integer(kind):
        column = column.cast(pa.float64())
        column = pc.if_else(pc.is_nan(column), None, column)
    # An output of varying length that began with lengths of one was written without that axis, and gets it back.
    while _depth(column.type) < _depth(kind):
        is_null = column.is_null()
        ends = np.cumsum(~is_null.to_numpy(zero_copy_only=False))
        offsets = np.concatenate([[0], ends]).astype(np.int32)
        column = pa.ListArray.from_arrays(offsets, column.drop_null(), mask=is_null)
    return column.cast(kind)


def as_text(column: Any) -> Any:
    """What Arrow cannot spell, such as a struct, is spelt as in JSON Lines, but for the quotes around text."""

    def spell(value: Any) -> str | None:
        if not isinstance(value, (int, float, str, list, dict, type(None))):
            value = spelled_out(value)
        return value if value is None or isinstance(value, str) else to_json(value)

    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        return pa.array(map(spell, values_of(column)), pa.string())


def _depth(kind: Any) -> int:
    return 1 + _depth(kind.value_type) if is_list(kind) else 0
