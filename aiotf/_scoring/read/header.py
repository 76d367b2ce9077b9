"""Finds the header of a CSV or TSV file, and with it the separator.

DuckDB guesses both from the rows' widths. So it takes a spreadsheet's title for the header, and if the last row is too
long it silently takes all the others for a title. Here the header is known by the names that the job needs.
"""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow.csv

from aiotf import DType
from aiotf._formats.json_tensors import brief
from aiotf._scoring.binding import FieldBinder
from aiotf._scoring.read.source import UNDECODED, InputFile
from aiotf._scoring.read.tables import TableReader
from aiotf.errors import InvalidArgumentError

NUMBER = re.compile(r"\s*[+-]?\d[\d.,]*\s*")
_MOST_TITLE_LINES = 30
_SEPARATORS = ",;\t|"
_MISSING_VALUES = {*pyarrow.csv.ConvertOptions().null_values, "None", "-", "?"}


class Dialect(NamedTuple):
    separator: str
    has_quotes: bool

    def split(self, lines: list[str]) -> tuple[list[str], int]:
        """The cells of the first row, and how many lines that takes."""
        quoting: Any = csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, quoting=quoting)
        try:
            return next(reader), reader.line_num
        except csv.Error:
            return [], 1


class Header(NamedTuple):
    table: TableReader
    dialect: Dialect
    rows: int  # up to and including it, or 0 if --columns stands for it
    is_spaced: bool  # whether a space follows each separator
    is_quoted: bool = False  # whether it starts with a quote, which shows that the file's writer quotes cells

    @property
    def ending(self) -> str:
        """Closes a quote if one is open, and makes the row too long. So Arrow hands that row's text back."""
        return 'x"' + self.dialect.separator * (len(self.table.names) + 1)


def lines_of(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(texts: Iterator[str], source: InputFile, binder: FieldBinder, usual: str) -> tuple[Header, str] | None:
    """The first line that names the columns which the job needs, and the text after it. None for an empty file."""
    if usual == source.flags.decimal:
        usual = ";"  # In a table of one column, nothing shows that the commas are no separators.
    if source.flags.columns:
        return _given_header(texts, source, binder, usual)
    lines: list[str] = []
    above: list[str] = []
    refusal, most_names = None, 0
    while len(above) <= _MOST_TITLE_LINES and (lines := lines or lines_of(next(texts, ""))):
        for separator in _separators(lines[0], usual):
            dialect = Dialect(separator, source.flags.quoting != "none")
            names, used = dialect.split(lines)
            if not count_filled(names):
                continue
            try:
                table = TableReader(binder, names, source)
                if not table.used and source.part.partition:  # Any line of a title would pass for the header.
                    table = TableReader(binder, names, source, uses_partition=False)
            except InvalidArgumentError as error:
                if count_filled(names) > most_names:
                    refusal, most_names = error, count_filled(names)
                continue
            nearby = above, lines[used : used + _MOST_TITLE_LINES if above else used]
            if _is_header(table, binder, *([dialect.split([line])[0] for line in each] for each in nearby)):
                if above:
                    line = len(above) + 1
                    source.notices.say(("header", line), f"{source.part.label}: the header is line {line}.")
                is_spaced = _is_spaced("".join(lines[:used]), separator, len(names), source)
                header = Header(table, dialect, len(above) + 1, is_spaced, lines[0].startswith('"'))
                return header, "".join(lines[used:])
        above.append(lines.pop(0))
    if any("\0" in line or UNDECODED.search(line) for line in above[:1]):
        encoding = source.flags.encoding or "UTF-8"
        raise InvalidArgumentError(f"Its first line is not text in {encoding}. If it is text, name its --encoding.")
    if refusal is not None:
        first = next(filter(str.strip, above))
        has_numbers = any(NUMBER.fullmatch(cell) for cell in re.split(f"[{_SEPARATORS}]", first))
        raise InvalidArgumentError(f"{refusal}{' If it has no header, name its columns with --columns.' * has_numbers}")
    if any(re.search(rf'[^\s"{_SEPARATORS}]', text) for text in itertools.chain(lines, texts)):
        raise InvalidArgumentError(f"Its first {len(above)} rows are empty. Delete the rows above its header.")
    return None


def _separators(line: str, usual: str) -> Iterator[str]:
    yield usual
    with contextlib.suppress(csv.Error):
        yield csv.Sniffer().sniff(line[:1000].rstrip("\r\n") + "\n", _SEPARATORS.replace(usual, "")).delimiter


def _is_header(table: TableReader, binder: FieldBinder, above: list[list[str]], below: list[list[str]]) -> bool:
    """Whether the line that `table` was made of is the header, or a row that happens to hold a column's name.

    A title is narrower than its table, or stands apart from it. Raises if a line above could be the header as well.
    """
    names, rivals = table.names, []
    for number, cells in enumerate(above, 1):
        # pandas leaves the first name empty, above its index.
        if count_filled(cells) and count_filled(["index", *cells[1:]]) >= count_filled(list(names)):
            rivals.append(number)
    touching = len(list(itertools.takewhile(count_filled, reversed(above))))
    near = [number for number in rivals if number > len(above) - touching]
    if sum(count_filled(above[number - 1]) >= count_filled(list(names)) for number in near) > 1:
        return False  # Those are a header and its first row.
    has_number = any(NUMBER.fullmatch(name) for index, name in enumerate(names) if index not in table.used)
    columns = zip(*(cells for cells in below if len(cells) == len(names)), strict=True)
    for index, column in enumerate(columns):
        # A word above a column of numbers is a name. In a line that holds numbers, it may stand for a missing one.
        is_word = not (NUMBER.fullmatch(names[index]) or names[index].strip() in _MISSING_VALUES)
        if is_word and all(map(NUMBER.fullmatch, column)) and (index in table.used or not has_number):
            return True
    # A table of one column has no wrong column to score. So its name is trusted if --input gave it, or below a phrase.
    if len(names) == 1 and near and (binder.chosen or len(above[near[0] - 1][0].split()) > 1):
        return True
    # If one word is all that matched, it may be a value. Only a column of text would go on to be scored without error.
    is_one_word = len(table.used) == 1 and DType.string in table.dtypes
    if (rivals and has_number) or (near and is_one_word):
        raise InvalidArgumentError(
            f"Its header could be line {rivals[-1]}, which lacks a column that the job needs, or line "
            f"{len(above) + 1}, which holds {brief(names[table.used[0]])}. In the first case, say which columns feed "
            "the model, with --input. In the second, delete the lines above the header."
        )
    return True


def _is_spaced(line: str, separator: str, width: int, source: InputFile) -> bool:
    spaces = re.sub('"[^"]*"', "", line).count(separator + " ")
    if spaces < width - 1 <= line.count(separator + " "):
        source.notices.correction = "it dropped the spaces at the start of cells"
    return 0 < width - 1 <= spaces


def _given_header(
    texts: Iterator[str], source: InputFile, binder: FieldBinder, usual: str
) -> tuple[Header, str] | None:
    """The separator is the one that gives most of the first lines as many cells as --columns names."""
    names, text = source.flags.columns or [], ""
    table = TableReader(binder, names, source)
    while not text.strip():
        if not (more := next(texts, "")):
            return None
        text += more
    lines = list(itertools.islice(filter(str.strip, lines_of(text)), _MOST_TITLE_LINES))
    dialects = {separator: Dialect(separator, source.flags.quoting != "none") for separator in _SEPARATORS}
    fits = {key: sum(len(each.split([line])[0]) == len(names) for line in lines) for key, each in dialects.items()}
    best = [separator for separator in fits if fits[separator] == max(fits.values())]
    if len(names) == 1 or not any(fits.values()) or (usual in best and usual != ","):
        best = [usual]
    if len(best) > 1:
        raise InvalidArgumentError(f"Its separator could be {best[0]!r} or {best[1]!r}. Give it a header line.")
    if [cell.strip().casefold() for cell in dialects[best[0]].split(lines)[0]] == [name.casefold() for name in names]:
        raise InvalidArgumentError("Its first line is a header with these very names. Leave out --columns.")
    return Header(table, dialects[best[0]], 0, False), text
