"""The spool of Parquet and CSV: a series of Arrow streams, each with some rows and a schema of its own.

The schemas may differ, since a column's type is known only from its values. It is null while every row has been bad,
and a string output is text only as long as it is UTF-8.
"""

import io
import math
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa

from aiotf._scoring.records import ResultNames, Results
from aiotf._scoring.write.lines import to_json
from aiotf._values.dtypes import Array
from aiotf.errors import InvalidArgumentError

_GROUP_BYTES = 8 << 20


def to_table(result_names: ResultNames, results: Results) -> Any:
    columns = {name: _from_values(kept) if isinstance(kept, list) else kept for name, kept in results.kept.items()}
    is_bad = np.zeros(results.size, bool)
    is_bad[list(results.errors)] = True
    for name in result_names.outputs:
        good = _from_arrays(name, [outputs[name] for outputs in results.outputs])
        columns[name] = good.take(pa.array(np.cumsum(~is_bad) - 1, mask=is_bad)) if results.errors else good
    if result_names.error:
        columns[result_names.error] = pa.array(map(results.errors.get, range(results.size)), pa.string())
    return pa.table(columns)


def serialize(table: Any) -> bytes:
    spool = io.BytesIO()
    with pa.ipc.new_stream(spool, table.schema) as stream:
        stream.write_table(table)
    return spool.getvalue()


def schema_of(result_names: ResultNames, spool: IO[bytes]) -> Any:
    """One that holds every row."""
    types = dict.fromkeys(result_names.all, pa.null())
    for table in _stored(spool):
        for field in table.schema:
            types[field.name] = _common_type(types[field.name], field.type)
    return pa.schema(types)


def tables(spool: IO[bytes], schema: Any) -> Iterator[Any]:
    """All the rows, a few megabytes at a time."""
    group, size = [], 0
    for table in _stored(spool):
        group.append(pa.table([_as_type(table[field.name].combine_chunks(), field.type) for field in schema], schema))
        size += table.nbytes + 1024 * table.num_columns  # a table costs memory even with one row
        if size >= _GROUP_BYTES:
            yield pa.concat_tables(group)
            group, size = [], 0
    if group:
        yield pa.concat_tables(group)


def _stored(spool: IO[bytes]) -> Iterator[Any]:
    end = spool.seek(0, io.SEEK_END)
    spool.seek(0)
    while spool.tell() < end:
        yield pa.ipc.open_stream(spool).read_all()


def _from_values(values: list[Any]) -> Any:
    """Fields of JSON or of examples. Those that no one type holds become text."""
    kinds = set(map(type, values)) - {type(None)}
    try:
        if kinds == {bytes}:
            return _from_bytes(values)
        if kinds == {int, float} or (len(kinds) <= 1 and kinds.isdisjoint({list, dict, tuple})):
            return pa.array(values)
    except (pa.ArrowException, OverflowError):
        pass
    return pa.array([value if value is None or isinstance(value, str) else to_json(value) for value in values])


def _from_bytes(values: Any, may_be_text: bool = True) -> Any:
    binary = pa.array(values, pa.binary())
    try:
        return binary.cast(pa.string()) if may_be_text else binary
    except pa.ArrowInvalid:
        return binary


def _from_arrays(name: str, parts: Sequence[Array]) -> Any:
    """A record's tensor becomes nested lists."""
    if not parts:
        return pa.nulls(0)
    flat = np.concatenate([part.ravel() for part in parts])
    if flat.dtype.kind == "c":
        raise InvalidArgumentError(f"The output {name!r} is {flat.dtype}, which a table cannot hold. Write a .npz.")
    if flat.dtype.kind == "O":
        column = _from_bytes(flat, may_be_text=not name.endswith("_bytes"))
    else:
        column = pa.array(flat.astype(np.float32) if flat.itemsize == 2 and flat.dtype.kind not in "iu" else flat)
    rank = max(part.ndim for part in parts)
    shapes = [(len(part), *[1] * (rank - part.ndim), *part.shape[1:]) for part in parts]
    for axis in reversed(range(1, rank)):
        lengths = np.repeat([shape[axis] for shape in shapes], [math.prod(shape[:axis]) for shape in shapes])
        column = pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32), column)
    return column


def _depth(kind: Any) -> int:
    return 1 + _depth(kind.value_type) if pa.types.is_list(kind) else 0


def _common_type(first: Any, second: Any) -> Any:
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if _depth(first) or _depth(second):
        return pa.list_(_common_type(*(kind.value_type if _depth(kind) else kind for kind in (first, second))))
    if {first, second} == {pa.int64(), pa.float64()}:
        return pa.float64()
    return pa.binary() if {first, second} == {pa.binary(), pa.string()} else pa.string()


def _as_type(column: Any, kind: Any) -> Any:
    """An output of varying length that began with lengths of one was written without that axis, and gets it back."""
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), kind)
    while _depth(column.type) < _depth(kind):
        is_null = column.is_null()
        ends = np.cumsum(~is_null.to_numpy(zero_copy_only=False))
        offsets = np.concatenate([[0], ends]).astype(np.int32)
        column = pa.ListArray.from_arrays(offsets, column.drop_null(), mask=is_null)
    return column.cast(kind, safe=False)
