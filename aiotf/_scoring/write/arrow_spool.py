"""The spool of Parquet and CSV: a series of Arrow streams, each with some rows and a schema of its own.

The schemas may differ, since a column's type is known only from its values. It is null while every row has been bad,
and a string output is text only as long as it is UTF-8.
"""

import contextlib
import io
import math
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa

from aiotf._scoring.records import ResultNames, Results
from aiotf._scoring.write import column_types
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
    # For each column, its types, and whether a piece of that type has a value.
    found: dict[str, dict[Any, bool]] = {name: {} for name in result_names.all}
    for table in _stored(spool):
        for field in table.schema:
            kinds = found[field.name]
            kinds[field.type] = kinds.get(field.type, False) or table[field.name].null_count < len(table)

    def type_of(name: str) -> Any:
        kinds = [kind for kind, has_values in found[name].items() if has_values]
        if len(kinds) <= 1:
            return next((kind for kind in (*kinds, *found[name]) if not pa.types.is_null(kind)), pa.null())
        if name not in result_names.kept:
            return column_types.for_output(kinds)
        return column_types.for_kept(kinds, lambda: (table[name].combine_chunks() for table in _stored(spool)))

    return pa.schema({name: type_of(name) for name in found})


def tables(spool: IO[bytes], schema: Any) -> Iterator[Any]:
    """All the rows, a few megabytes at a time."""
    group, size = [], 0
    for table in _stored(spool):
        group.append(
            pa.table([column_types.cast(table[field.name].combine_chunks(), field.type) for field in schema], schema)
        )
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
        if kinds == {int, float} and all(type(x) is not float or x.is_integer() or math.isnan(x) for x in values):
            with contextlib.suppress(OverflowError):  # NaN is how pandas writes a missing integer.
                return pa.array([None if x is None or x != x else int(x) for x in values], pa.int64())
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
