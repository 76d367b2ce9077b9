"""Decimal commas and thousands marks in CSV and TSV. A number that could be read in two ways is never guessed."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from aiotf import DType
from aiotf._formats.arrow_cells import Faults, decoded, positions
from aiotf._formats.json_tensors import brief
from aiotf._scoring.read.header import Header
from aiotf._scoring.read.source import InputFile

_SPACES = " '\xa0\u202f"  # Besides the point and the comma, these set off thousands.
_OTHER_MARK = {".": ",", ",": "."}


def text_bytes(texts: Any) -> bytes:
    """The bytes of all the cells together. Searching these is many times as fast as searching each cell."""
    return bytes(texts.buffers()[2] or b"")


def _fits(texts: Any, mark: str) -> Any:
    """Which of the texts are empty, or numbers if `mark` is the decimal mark."""
    grouped = rf"[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_SPACES}]\d{{3}})+"
    digits = rf"(\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+"  # A point alone is how SAS and Stata write a missing value.
    return pc.match_substring_regex(texts, rf"^([+-]?({digits})([eE][+-]?\d+)?)?$")


def _with_point(texts: Any, mark: str) -> Any:
    data = text_bytes(texts)
    for separator in _OTHER_MARK[mark] + _SPACES:
        if separator.encode() in data:
            texts = pc.replace_substring(texts, separator, "")
    return pc.replace_substring(texts, mark, ".")


def _marks_shown(texts: Any) -> list[str]:
    """The decimal marks that some of the texts prove, as 1,5 does and 1,500 does not."""
    fits = {mark: _fits(texts, mark) for mark in _OTHER_MARK}
    return [mark for mark in fits if pc.any(pc.and_not(fits[mark], fits[_OTHER_MARK[mark]])).as_py()]


def _trimmed(columns: Sequence[Any]) -> Any:
    return pc.utf8_trim_whitespace(pa.concat_arrays([decoded(column) for column in columns]))


def _others_show_points(rows: Any) -> bool:
    """Whether any column at all shows decimal points, and none commas.

    A column that does not feed the model may hold dates or numbers of sections, such as 24.12 or 1.2. So it must hold
    only numbers, and one of them must be like 0.25 or 3.14159.
    """
    columns = [_trimmed([column]) for column in rows.columns if pc.any(pc.match_substring(column, ".")).as_py()]
    return any(
        pc.any(pc.match_substring_regex(texts, r"^[+-]?(0\.\d+|\d+\.\d{5,}|\d{4,}\.\d{3,})$")).as_py()
        and pc.all(_fits(texts, ".")).as_py()
        for texts in columns
    ) and "," not in _marks_shown(_trimmed(rows.columns))


class NumberSpelling:
    """How one file writes its numbers. `rows` are its first rows, as a table of text."""

    def __init__(self, source: InputFile, header: Header, rows: Any) -> None:
        self._given, self._notices = source.flags.decimal, source.notices
        self._separator = header.dialect.separator if rows.num_columns > 1 else None
        self._shown = None  # The decimal mark that those rows prove.
        if self._given is None and self._separator != "," and header.table.number_columns:
            shown = _marks_shown(_trimmed([rows.column(index) for index in header.table.number_columns]))
            if len(shown) == 1:
                self._shown = shown[0]
            elif not shown and _others_show_points(rows):
                self._shown = "."

    def respell(self, cells: Any, dtype: DType) -> tuple[Any, Faults]:
        """The cells with a decimal point and no thousands marks, and the faults of those that are ambiguous."""
        # Semicolons stand where the comma is the decimal mark. Elsewhere 12.000 is doubtful only for an integer.
        is_european = self._separator == ";"
        doubts_point = self._shown != "." and self._separator != "," and (is_european or dtype.numpy.kind in "iu")
        all_bytes = text_bytes(cells)
        if not (self._given or b"," in all_bytes or (doubts_point and b"." in all_bytes)):
            return cells, {}
        texts = pc.utf8_trim_whitespace(cells).fill_null("")
        if self._given:
            mark, is_read = self._given, _fits(texts, self._given)
            is_refused = pc.and_not(_fits(texts, _OTHER_MARK[mark]), is_read)
            fault = f"which is not a number with --decimal {mark!r}"
        else:
            mark, as_comma, as_point = ",", _fits(texts, ","), _fits(texts, ".")
            is_read = as_comma if self._shown == "," else pc.and_not(as_comma, as_point)
            is_read = pc.and_(is_read, is_european)
            is_refused = pc.and_(pc.match_substring(texts, ","), pc.or_(as_comma, as_point))
            if doubts_point:
                is_refused = pc.or_(is_refused, pc.and_(pc.match_substring(texts, "."), as_comma))
            is_refused = pc.and_not(is_refused, is_read)
            fault = "in which a comma or a point may be the decimal mark or set off thousands. "
            fault += "Name the decimal mark, with --decimal ',' or --decimal '.'"
        faults = {at: f"is {brief(texts[at].as_py())}, {fault}" for at in positions(is_refused)}
        respelled = pc.if_else(is_read, _with_point(texts, mark), texts)
        if not respelled.equals(texts) or any("," not in texts[at].as_py() for at in faults):
            self._notices.correction = "it knew neither decimal commas nor thousands points"
        return pc.if_else(cells.is_null(), cells, respelled), faults
