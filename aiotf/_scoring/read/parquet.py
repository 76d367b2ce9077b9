"""Reads a Parquet file, or a folder of its parts."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from aiotf._scoring.binding import FieldBinder
from aiotf._scoring.read.source import InputFile
from aiotf._scoring.read.tables import TableReader
from aiotf._scoring.records import Chunk
from aiotf.errors import InvalidArgumentError

_BLOCK_ROWS = 4096
_BLOCK_BYTES = 4 << 20
# With a buffer, Arrow reads a column a page at a time. Without one, it holds a whole row group.
_BUFFER_BYTES = 1 << 16


def read_parquet(source: InputFile, binder: FieldBinder) -> Iterator[Chunk]:
    if source.is_pipe:
        raise InvalidArgumentError("Parquet is read from its end, so it cannot come through a pipe. Name a file.")
    # Spark and its kin mark what is not data, such as _SUCCESS, with an underscore.
    parts = [name for name in source.files if not any(part.startswith("_") for part in name.split(os.sep))]
    parts = parts if os.path.isdir(source.path or "") else [""]
    total = start = 0
    for name in parts:
        with _open(source, name) as file:
            total += file.metadata.num_rows
    for name in parts:
        with _open(source, name) as file:
            table = TableReader(binder, file.schema_arrow.names)
            names = [table.names[index] for index in table.used]
            # Arrow's threads would take twice the processor time, which the model needs.
            size = _rows_in_block(file, names, binder.batch_size)
            for rows in file.iter_batches(size, columns=names, use_threads=False):
                columns = {index: rows.column(table.names[index]) for index in table.used}
                numbers = range(start, start := start + len(rows))
                yield Chunk(len(rows), start / total, functools.partial(table.block, columns, numbers, {}))


@contextlib.contextmanager
def _open(source: InputFile, name: str) -> Iterator[Any]:
    path = os.path.join(source.label, name) if name else source.path or "/dev/stdin"
    try:
        # Given a name, Arrow would take one like s3://... for an address.
        with pa.OSFile(os.fsencode(path)) as file:
            yield pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InvalidArgumentError(f"{name or 'It'} is damaged, or not a Parquet file: {error}") from None


def _rows_in_block(file: Any, names: list[str], batch_size: int) -> int:
    """Whole batches, of a few megabytes together if the first row group is typical."""
    if not file.metadata.num_row_groups:
        return batch_size
    group, wanted = file.metadata.row_group(0), set(names)
    leaves = (group.column(index) for index in range(group.num_columns))
    # Repeated values are stored in far less than they take in memory.
    size = sum(
        max(leaf.total_uncompressed_size, 4 * leaf.num_values)
        for leaf in leaves
        if leaf.path_in_schema in wanted or leaf.path_in_schema.partition(".")[0] in wanted
    )
    rows: int = min(_BLOCK_ROWS, _BLOCK_BYTES * group.num_rows // max(size, 1))
    return max(rows // batch_size, 2) * batch_size
