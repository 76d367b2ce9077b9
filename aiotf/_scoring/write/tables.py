"""Writes Parquet, CSV and TSV."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from aiotf import TensorSpec
from aiotf._scoring.records import ResultNames, Results
from aiotf._scoring.write import Writer, arrow_spool
from aiotf._scoring.write.column_types import as_text
from aiotf.errors import InvalidArgumentError

# A spreadsheet runs a cell that starts like this, unless it is a plain number.
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_SIGNED_NUMBER = r"^ *[+-](\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)? *$"


def write_parquet(result_names: ResultNames, specs: Mapping[str, TensorSpec]) -> Writer:
    def convert(spool: IO[bytes], file: IO[bytes]) -> None:
        schema = arrow_spool.schema_of(result_names, spool)
        with pq.ParquetWriter(file, schema) as writer:
            for table in arrow_spool.tables(spool, schema):
                writer.write_table(table)

    return Writer(lambda results: arrow_spool.serialize(arrow_spool.to_table(result_names, results)), convert)


def write_csv(result_names: ResultNames, specs: Mapping[str, TensorSpec], separator: str = ",") -> Writer:
    def encode(results: Results) -> bytes:
        table = arrow_spool.to_table(result_names, results)
        _header(table.schema, _widths(result_names, [table]))  # now, so that a clash of names does not wait for the end
        return arrow_spool.serialize(table)

    def convert(spool: IO[bytes], file: IO[bytes]) -> None:
        schema = arrow_spool.schema_of(result_names, spool)
        widths = _widths(result_names, arrow_spool.tables(spool, schema))
        names = _for_spreadsheet(pa.array(_header(schema, widths), pa.string())).to_pylist()
        empty = pa.table([pa.nulls(0)] * len(names), names)
        pyarrow.csv.write_csv(empty, file, pyarrow.csv.WriteOptions(delimiter=separator))
        for table in arrow_spool.tables(spool, schema):
            columns = []
            for name in schema.names:
                column = table[name].combine_chunks()
                columns += _numbered(column, widths[name]) if name in widths else [column]
            rows = pa.table([_for_spreadsheet(column) for column in columns], names)
            pyarrow.csv.write_csv(rows, file, pyarrow.csv.WriteOptions(include_header=False, delimiter=separator))

    return Writer(encode, convert)


write_tsv = functools.partial(write_csv, separator="\t")


def _widths(result_names: ResultNames, tables: Iterable[Any]) -> dict[str, int]:
    """The most elements in one record, for each output that is not a scalar."""
    widths: dict[str, int] = {}
    for table in tables:
        for name in result_names.outputs:
            if pa.types.is_list(table[name].type):
                bounds = _flatten(table[name].combine_chunks())[1]
                widths[name] = max(widths.get(name, 1), int(np.diff(bounds).max(initial=0)))
    return widths


def _header(schema: Any, widths: Mapping[str, int]) -> list[str]:
    names = []
    for name in schema.names:
        names += [f"{name}_{index}" for index in range(widths[name])] if name in widths else [name]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidArgumentError(f"Two columns of the output would be named {twice[0]!r}. Write a .parquet.")
    return names


def _flatten(column: Any) -> tuple[Any, Any]:
    """The innermost elements, and where each row's begin among them, followed by where the last row's end."""
    bounds = np.arange(len(column) + 1)
    while pa.types.is_list(column.type):
        bounds, column = column.offsets.to_numpy()[bounds], column.values
    return column, bounds


def _numbered(column: Any, width: int) -> list[Any]:
    elements, bounds = _flatten(column)
    return [elements.take(pa.array(bounds[:-1] + at, mask=bounds[:-1] + at >= bounds[1:])) for at in range(width)]


def _for_spreadsheet(column: Any) -> Any:
    """A column that CSV can hold, and that a spreadsheet will only show."""
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_null(kind):
        return column
    text = as_text(column)
    is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _SIGNED_NUMBER))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
