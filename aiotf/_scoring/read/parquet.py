"""Reads a Parquet file."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from aiotf._formats.arrow_cells import is_list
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
    with _open(source) as file:
        table = TableReader(binder, file.schema_arrow.names, source)
        table.announce()
        names = [table.names[index] for index in table.used]
        if any(_was_misread(file.schema_arrow.field(name).type) for name in names):
            source.notices.correction = "it misread one of Arrow's extension types, such as a permuted tensor"
        start, size = 0, _rows_in_block(file, names, binder.batch_size)
        # Arrow's threads would take twice the processor time, which the model needs.
        for rows in file.iter_batches(size, columns=names, use_threads=False):
            columns = {index: rows.column(table.names[index]) for index in table.used}
            numbers = range(start, start := start + len(rows))
            yield Chunk(len(rows), start / file.metadata.num_rows, functools.partial(table.block, columns, numbers, {}))


def check_parquet(source: InputFile, binder: FieldBinder) -> None:
    """Raises if its footer is damaged, or lacks a column that the job needs."""
    with _open(source) as file:
        TableReader(binder, file.schema_arrow.names, source)


def _was_misread(kind: Any) -> bool:
    """Whether the release with version 1 of the progress file fed other values from a column of this type."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return kind.permutation not in (None, list(range(len(kind.shape))))
    return _was_misread(kind.value_type) if is_list(kind) else getattr(kind, "extension_name", "") == "arrow.bool8"


@contextlib.contextmanager
def _open(source: InputFile) -> Iterator[Any]:
    path = source.part.path
    if source.part.is_pipe:
        raise InvalidArgumentError("Parquet is read from its end, so it cannot come through a pipe. Name a file.")
    try:
        # Given a name, Arrow would take one like s3://... for an address.
        with source.content if path == "-" else pa.OSFile(os.fsencode(path)) as file:
            yield pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InvalidArgumentError(f"It is damaged, or not a Parquet file: {error}") from None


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
