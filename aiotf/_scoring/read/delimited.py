"""Reads CSV and TSV.

Arrow and the `csv` module do the parsing, a piece at a time, since no library's single call does the whole job:

- Arrow and Polars must be told the separator and the header's line. Arrow's streaming reader holds back the rows of
  a slow pipe, and leaves no place among the rows for a malformed one.
- DuckDB guesses both from the rows' widths. So it takes a spreadsheet's title for the header, and if the last row is
  too long it silently takes all the others for a title. Here the header is known by the names that the job needs.
"""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from aiotf._formats.arrow_cells import decoded, positions
from aiotf._formats.json_tensors import brief
from aiotf._scoring.binding import FieldBinder
from aiotf._scoring.read.source import InputFile
from aiotf._scoring.read.tables import TableReader
from aiotf._scoring.records import Block, Chunk
from aiotf.errors import InvalidArgumentError

_PIECE_BYTES = 1 << 20
_MOST_CELL_CHARACTERS = 16 << 20
_MOST_TITLE_LINES = 30
_SEPARATORS = ",;\t|"
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
# Stands for such a byte, which Arrow would refuse along with all the rows around it. Unicode keeps it for such uses.
_BAD_BYTE = "\uffff"
_STRAY_QUOTE = "It opens a quote that is not closed at the end of a cell. Put that cell in quotes, and double its own."


class _Header(NamedTuple):
    table: TableReader
    separator: str
    rows: int  # up to and including it
    is_spaced: bool  # a space follows each separator

    @property
    def ending(self) -> str:
        """Closes a quote if one is open, and makes the row too long. So Arrow hands that row's text back."""
        return 'x"' + self.separator * (len(self.table.names) + 1)


def read_csv(source: InputFile, binder: FieldBinder, separator: str = ",") -> Iterator[Chunk]:
    csv.field_size_limit(_MOST_CELL_CHARACTERS)
    texts = source.texts(_PIECE_BYTES)
    found = _find_header(texts, binder, separator)
    if found is None:
        return
    header, first = found
    number = header.rows + 1  # as a spreadsheet numbers them
    for rows, errors in _pieces(itertools.chain([first], texts), header):
        filled = np.setdiff1d(np.arange(len(rows)), [row for row in _blank(rows) if row not in errors])
        if len(filled):
            yield Chunk(len(filled), source.done(), functools.partial(_block, header, rows, errors, filled, number))
        number += len(rows)


def read_tsv(source: InputFile, binder: FieldBinder) -> Iterator[Chunk]:
    return read_csv(source, binder, "\t")


def _find_header(texts: Iterator[str], binder: FieldBinder, usual: str) -> tuple[_Header, str] | None:
    """The first line that names the columns which the job needs, and the text after it. None for an empty file."""
    lines: list[str] = []
    above: list[str] = []
    refusal, most_names = None, 0
    while len(above) <= _MOST_TITLE_LINES:
        lines = lines or io.StringIO(next(texts, "")).readlines()
        if not lines:
            break
        for separator in _separators(lines[0], usual):
            names, used = _split(lines, separator)
            if not _count(names):
                continue
            try:
                table = TableReader(binder, names)
            except InvalidArgumentError as error:
                if _count(names) > most_names:
                    refusal, most_names = error, _count(names)
                continue
            # Straight below a header and its rows, this is a row that happens to hold a column's name.
            widths = itertools.takewhile(bool, (_count(_split([line], separator)[0]) for line in reversed(above)))
            if sum(width >= _count(names) for width in widths) < 2:
                is_spaced = 0 < len(names) - 1 <= lines[0].count(separator + " ")
                return _Header(table, separator, len(above) + 1, is_spaced), "".join(lines[used:])
        above.append(lines.pop(0))
    if any("\0" in line or _NOT_UTF8.search(line) for line in above[:1]):
        raise InvalidArgumentError("Its first line is not text in UTF-8. Save it as CSV in UTF-8.")
    if refusal is not None:
        raise refusal
    return None


def _separators(line: str, usual: str) -> Iterator[str]:
    yield usual
    with contextlib.suppress(csv.Error):
        yield csv.Sniffer().sniff(line[:1000], _SEPARATORS.replace(usual, "")).delimiter


def _split(lines: list[str], separator: str) -> tuple[list[str], int]:
    """The cells of the first row, and how many lines that takes."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return [], 1


def _count(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _pieces(texts: Iterator[str], header: _Header) -> Iterator[tuple[Any, dict[int, str]]]:
    """Tables of text with a row for every row of the file, and the faults of those that are malformed."""
    unfinished = ""
    for piece in itertools.chain(texts, [None]):
        text = unfinished + (piece or "")
        rows, errors, unfinished = _parse(text, header)
        if len(rows) < text.count("\n") and (mended := _end_stray_quotes(text, header, piece is None)) != text:
            rows, errors, unfinished = _parse(mended, header)
        yield rows, errors


def _end_stray_quotes(text: str, header: _Header, is_last: bool) -> str:
    """Arrow would let such a quote swallow the rows up to the next one. Only Python's parser has a strict mode."""

    def row_at(start: int, stop: int, strict: bool) -> tuple[int, bool]:
        """Where it ends, which is past `stop` if it goes on, and whether it is well-formed."""
        following = itertools.chain(map(lines.__getitem__, range(start, stop)), [""])
        reader = csv.reader(following, delimiter=header.separator, strict=strict)
        try:
            next(reader)
        except csv.Error:
            return start + reader.line_num, False
        return start + reader.line_num, True

    lines, at = io.StringIO(text).readlines(), 0
    while at < len(lines):
        end, is_well_formed = row_at(at, len(lines), strict=True)
        if not is_well_formed and (is_last or end <= len(lines)):
            end = at + 1
            if row_at(at, end, strict=False)[0] > end:
                lines[at] = f"{lines[at][:-1]}{header.ending}\n"
        at = end
    return "".join(lines)


def _parse(text: str, header: _Header) -> tuple[Any, dict[int, str], str]:
    """Also returns the text of a last row that goes on in the next piece, since it ends inside quotes."""
    width, ending = len(header.table.names), header.ending
    misfits: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        misfits[row.number - 1] = row.text
        return "skip"

    try:
        data = (text + ending).encode()
    except UnicodeEncodeError:
        data = _NOT_UTF8.sub(_BAD_BYTE, text + ending).encode()
    names = [str(index) for index in range(width)]
    rows = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=header.separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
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
    split = {row: _split([line.removesuffix(ending)], header.separator)[0] for row, line in misfits.items()}
    errors = {
        row: f"The header has {width} fields, but this row has {len(cells)}."
        + (f" A value with {header.separator!r} in it, such as a decimal comma, needs quotes." * (len(cells) > width))
        for row, cells in split.items()
        if len(cells) != width and (_count(cells) or not cells)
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


def _block(header: _Header, rows: Any, errors: dict[int, str], filled: Any, first_number: int) -> Block:
    table = header.table
    if len(filled) < len(rows):
        rows = rows.take(filled)
        errors = {int(np.searchsorted(filled, row)): fault for row, fault in errors.items()}
    columns = {index: decoded(rows.column(index)) for index in table.used}
    if header.is_spaced:
        columns = {index: _without_space(column) for index, column in columns.items()}
    together = pa.concat_arrays(list(columns.values())) if columns else pa.array([], pa.string())
    for at in positions(pc.match_substring(together, _BAD_BYTE)):
        index = table.used[at // len(rows)]
        errors.setdefault(at % len(rows), f"The column {brief(table.names[index])} is not UTF-8. Save it as UTF-8.")
    return table.block(columns, (filled + first_number).tolist(), errors)
