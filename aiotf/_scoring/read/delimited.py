"""Reads CSV and TSV.

Arrow does the parsing, a piece at a time. Its streaming reader would hold back the rows of a slow pipe, and leave no
place among the rows for a malformed one.
"""

import csv
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from aiotf._formats.arrow_cells import decoded, positions
from aiotf._formats.json_tensors import brief
from aiotf._scoring.binding import FieldBinder
from aiotf._scoring.read import quotes
from aiotf._scoring.read.escapes import double_escaped_quotes
from aiotf._scoring.read.header import NUMBER, Header, count_filled, find_header
from aiotf._scoring.read.numbers import NumberSpelling, text_bytes
from aiotf._scoring.read.source import ENCODING_ADVICE, UNDECODED, InputFile
from aiotf._scoring.records import Block, Chunk

_PIECE_BYTES = 1 << 20
_MOST_CELL_CHARACTERS = 16 << 20
# Stands for a byte that could not be decoded, which Arrow would refuse along with all the rows around it.
# Unicode keeps this character for such uses.
_BAD_BYTE = "\uffff"
_STRAY_QUOTE = (
    "It opens a quote that is not closed at the end of a cell. Put that cell in quotes and double its own, "
    "or pass --quoting none."
)


def read_csv(source: InputFile, binder: FieldBinder, separator: str = ",") -> Iterator[Chunk]:
    csv.field_size_limit(_MOST_CELL_CHARACTERS)
    texts = source.texts(_PIECE_BYTES, keeps_line_ends=True)
    found = find_header(texts, source, binder, separator)
    if found is None:
        return
    header, first = found
    header.table.announce()

    def note_empty(numbers: Any) -> None:
        if len(numbers):
            source.notices.empty_rows(len(numbers), f"{source.part.label}, row {numbers[0]}")

    spelling: NumberSpelling | None = None
    for rows, errors, number in _pieces(itertools.chain([first], texts), header, source):
        empty = np.array([row for row in _blank(rows) if row not in errors], int)
        filled = np.setdiff1d(np.arange(len(rows)), empty)
        is_trailing = empty > filled.max(initial=-1)
        note_empty(empty[~is_trailing] + number)
        if len(filled):
            source.notices.record_follows()
            spelling = spelling or NumberSpelling(source, header, rows)
            decode = functools.partial(_block, source, header, spelling, rows, errors, filled, number)
            yield Chunk(len(filled), source.done(), decode)
        note_empty(empty[is_trailing] + number)


read_tsv = functools.partial(read_csv, separator="\t")


def _pieces(texts: Iterator[str], header: Header, source: InputFile) -> Iterator[tuple[Any, dict[int, str], int]]:
    """Tables of text with a row for every row of the file, the faults of malformed rows, and the first row's number."""
    unfinished, number = "", header.rows + 1  # Rows are numbered as in a spreadsheet.
    for piece in itertools.chain(texts, [None]):
        text, held = unfinished + (piece or ""), ""
        if source.flags.quoting is None and '\\"' in text:
            may_hold = piece is not None and len(unfinished) < _MOST_CELL_CHARACTERS
            text, held = double_escaped_quotes(text, may_hold, header, source)
        rows, errors, unfinished = _parse(text, header)
        if quotes.needs_mending(text, len(rows), header):
            mended = quotes.mend(text, number, piece is None, header, source)
            if mended != text:
                rows, errors, unfinished = _parse(mended, header)
        yield rows, errors, number
        number += len(rows)
        unfinished += held


def _parse(text: str, header: Header) -> tuple[Any, dict[int, str], str]:
    """Also returns the text of a last row that goes on in the next piece, since it ends inside quotes."""
    width, ending, separator = len(header.table.names), header.ending, header.dialect.separator
    misfits: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        misfits[row.number - 1] = row.text
        return "skip"

    try:
        data = (text + ending).encode()
    except UnicodeEncodeError:
        data = UNDECODED.sub(_BAD_BYTE, text + ending).encode()
    names = [str(index) for index in range(width)]
    rows = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char=header.dialect.has_quotes and '"',
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            check_utf8=False,
            null_values=[""],
            strings_can_be_null=width == 1,
            quoted_strings_can_be_null=False,
        ),
    )
    unfinished = misfits.popitem()[1].removesuffix(ending)
    if not misfits:
        return rows, {}, unfinished
    # A misfit takes its place among the rows, so that its fields are kept. One of spaces alone is no fault.
    split = {row: header.dialect.split([line.removesuffix(ending)])[0] for row, line in misfits.items()}
    errors = {
        row: f"{'The header has' if header.rows else '--columns names'} {width} fields, but this row has {len(cells)}."
        + (f" A value with {separator!r} in it, such as a decimal comma, needs quotes." * (len(cells) > width))
        + " Or pass --decimal ','." * (width == 1 and separator == "," and all(map(NUMBER.fullmatch, cells)))
        for row, cells in split.items()
        if len(cells) != width and (count_filled(cells) or not cells)
    }
    errors |= {row: _STRAY_QUOTE for row, line in misfits.items() if line.endswith(ending)}
    is_misfit = np.isin(np.arange(len(rows) + len(split)), list(split))
    order = np.argsort(np.argsort(is_misfit, kind="stable"))
    return pa.concat_tables([rows, _table(list(split.values()), width)]).take(order), errors, unfinished


def _table(rows: list[list[str]], width: int) -> Any:
    columns = ([cells[at] if at < len(cells) and any(cells) else None for cells in rows] for at in range(width))
    return pa.table({str(at): pa.array(column, pa.string()) for at, column in enumerate(columns)})


def _blank(rows: Any) -> list[int]:
    if rows.num_columns == 1:  # there a blank line is null, and "" is how programs write an empty cell
        return positions(pc.utf8_is_space(decoded(rows.column(0))).fill_null(True))
    candidates = np.arange(len(rows))
    for index in range(rows.num_columns):
        if len(candidates):
            lengths = pc.binary_length(pc.utf8_trim_whitespace(rows.column(index).take(candidates)))
            candidates = candidates[lengths.fill_null(0).to_numpy() == 0]
    return list(candidates.tolist())


def _without_space(cells: Any) -> Any:
    """Arrow takes quotes after a space for part of the value."""
    trimmed = pc.utf8_ltrim(cells, " ")
    unquoted = pc.replace_substring(pc.utf8_slice_codeunits(trimmed, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(cells, '^ +".*"$'), unquoted, trimmed)


def _block(
    source: InputFile,
    header: Header,
    spelling: NumberSpelling,
    rows: Any,
    errors: dict[int, str],
    filled: Any,
    first_number: int,
) -> Block:
    table = header.table
    if len(filled) < len(rows):
        rows = rows.take(filled)
        errors = {int(np.searchsorted(filled, row)): fault for row, fault in errors.items()}
    columns = {index: decoded(rows.column(index)) for index in table.used}
    if header.is_spaced:
        columns = {index: _without_space(column) for index, column in columns.items()}
    together = pa.concat_arrays(list(columns.values())) if columns else pa.array([], pa.string())
    all_bytes = text_bytes(together)
    if b"\r" in all_bytes:
        source.notices.correction = "it changed the line ends inside cells"
    for at in positions(pc.match_substring(together, _BAD_BYTE)) if _BAD_BYTE.encode() in all_bytes else ():
        name, encoding = brief(table.names[table.used[at // len(rows)]]), source.flags.encoding or "UTF-8"
        errors.setdefault(at % len(rows), f"The column {name} is not {encoding}. {ENCODING_ADVICE}")
    return table.block(columns, (filled + first_number).tolist(), errors, spelling.respell)
