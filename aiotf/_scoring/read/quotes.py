"""Keeps a quote that is only text from swallowing the rows up to the next quote, as it would in Arrow's parser.

Many programs write TSV with no quoting at all, and a file does not say whether it has any. So each row that starts a
cell with a quote is judged by itself, with Python's parser, which has a strict mode.
"""

import csv
import itertools
import re

import pyarrow as pa
import pyarrow.compute as pc

from aiotf._scoring.read.header import NUMBER, Header, lines_of
from aiotf._scoring.read.source import InputFile
from aiotf.errors import InvalidArgumentError

# A cell of TSV such as: "Good" film. No program that quotes its cells writes that.
_TEXT_AFTER_QUOTE = r'(?:^|[\t\r\n])"(?:[^"\r\n]|"")*"(?:[^" \t\r\n]| +[^ \t\r\n])'


def needs_mending(text: str, rows: int, header: Header) -> bool:
    """A quick test, given how many rows Arrow found in `text`."""
    if not header.dialect.has_quotes or '"' not in text:
        return False
    lines = text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)
    if rows < lines or header.dialect.separator != "\t":
        return rows < lines
    return _matches(text, _TEXT_AFTER_QUOTE)


def _matches(text: str, pattern: str) -> bool:
    """Arrow's regular expressions are many times as fast as Python's on a megabyte."""
    return bool(pc.match_substring_regex(pa.scalar(text.encode(errors="replace")), pattern).as_py())


def _shows_quoting(text: str, header: Header) -> bool:
    """Whether a program that quotes cells wrote it: no quote is out of place, and some are doubled or in the header."""
    ends, opened = rf"{header.dialect.separator}\r\n", '"(?:[^"]|"")*'
    well_formed = rf'^(?:(?:{opened}"|[^"{ends}]*)[{ends}])*(?:{opened})?$'
    return (header.is_quoted or '""' in text) and _matches(text, well_formed)


def mend(text: str, first_number: int, is_last: bool, header: Header, source: InputFile) -> str:
    """The text, with each row whose quotes are text quoted properly, and each other stray quote closed in its line."""
    # A quote that is still open at the file's end, or at the limit of a cell's size, is a stray one in any file.
    if not is_last and len(text) < csv.field_size_limit() and _shows_quoting(text, header):
        return text
    separator, width = header.dialect.separator, len(header.table.names)
    may_guess = source.flags.quoting is None

    def row_at(start: int, stop: int, strict: bool) -> tuple[int, bool]:
        """The line at which the row ends, which is past `stop` if it goes on, and whether it is well-formed."""
        following = itertools.chain(map(lines.__getitem__, range(start, stop)), [""])
        reader = csv.reader(following, delimiter=separator, strict=strict)
        try:
            next(reader)
        except csv.Error:
            return start + reader.line_num, False
        return start + reader.line_num, True

    lines, at = lines_of(text), 0
    for number in itertools.count(first_number):
        if at >= len(lines):
            break
        line = lines[at].rstrip("\r\n")
        end, is_well_formed = row_at(at, len(lines), strict=True) if '"' in line else (at + 1, True)
        if end > len(lines) and not is_last:
            break  # The next piece will show how it ends.
        is_open = not is_well_formed and row_at(at, at + 1, strict=False)[0] > at + 1
        if is_well_formed:
            is_text = end > at + 1 and may_guess and _are_rows(lines[at:end], separator, width, number)
        else:
            is_whole = may_guess and separator == "\t" and line.count("\t") == width - 1
            is_text = is_whole and (is_open or bool(re.search(_TEXT_AFTER_QUOTE, line)))
        if is_text:
            lines[at] = "\t".join('"' + cell.replace('"', '""') + '"' for cell in line.split("\t")) + "\n"
            source.notices.correction = "it took a quote that is text for the start of a quoted cell"
            advice = "If no cell of the file is quoted, pass --quoting none."
            source.notices.say("quotes", f"{source.part.label}: the quotes in row {number} are read as text. {advice}")
        elif is_open:
            lines[at] = f"{line}{header.ending}\n"
        at = end if is_well_formed and not is_text else at + 1
    return "".join(lines)


def _are_rows(lines: list[str], separator: str, width: int, number: int) -> bool:
    """Whether the lines that a pair of quotes spans are rows by themselves. Raises if they could be either.

    In a real cell of several lines, the first and the last are both as wide as a row only if the cell holds separators.
    """
    rows = [line.rstrip("\r\n").split(separator) for line in lines if line.strip()]
    # The later lines of a cell of source code may have as many tabs as a row, but they start with one.
    is_indented = rows[0][0] and not any(len(row) == width and row[0] for row in rows[1:])
    if len(rows[0]) != width or len(rows[-1]) != width or is_indented:
        return False
    ends_differ = lines[-1].endswith("\r\n") and not lines[0].endswith("\r\n")  # Excel breaks a cell with LF alone.
    has_paragraphs = width == 1 and len(rows) < len(lines)
    if ends_differ or has_paragraphs:
        return False
    has_column_of_numbers = all(len(row) == width for row in rows) and any(
        all(map(NUMBER.fullmatch, column)) for column in zip(*rows, strict=True)
    )
    if separator == "\t" and has_column_of_numbers:
        return True
    # Commas are common in cells, as in a postal address, and files of CSV with no quoting are rare.
    if separator != "\t" and not (has_column_of_numbers and len(rows) > 2):
        return False
    raise InvalidArgumentError(
        f"Row {number} opens a quote that closes {len(lines) - 1} line{'s' * (len(lines) > 2)} below, but those lines "
        "could be rows by themselves. Pass --quoting none if they are, or --quoting csv if they are one cell."
    )
