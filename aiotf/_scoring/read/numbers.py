"""Decimal commas and thousands marks in CSV and TSV. A number that could be read in two ways is never guessed."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from aiotf import DType
from aiotf._formats.arrow_cells import Faults, positions
from aiotf._formats.json_tensors import brief
from aiotf._scoring.read.source import InputFile

_SPACES = " '\xa0\u202f"  # Besides the point and the comma, these set off thousands.
_OTHER_MARK = {".": ",", ",": "."}


def text_bytes(texts: Any) -> bytes:
    """The bytes of all the cells together. Searching these is many times as fast as searching each cell."""
    return bytes(texts.buffers()[2] or b"")


def _fits(texts: Any, mark: str) -> Any:
    """Which of the texts are numbers if `mark` is the decimal mark."""
    grouped = rf"[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_SPACES}]\d{{3}})+"
    return pc.match_substring_regex(texts, rf"^[+-]?(\d*|{grouped})([{mark}]\d*)?([eE][+-]?\d+)?$")


def _with_point(texts: Any, mark: str) -> Any:
    data = text_bytes(texts)
    for separator in _OTHER_MARK[mark] + _SPACES:
        if separator.encode() in data:
            texts = pc.replace_substring(texts, separator, "")
    return pc.replace_substring(texts, mark, ".")


class NumberSpelling:
    """How one file writes its numbers.

    `first_cells` are the columns of numbers in its first rows. `separator` is None for a table of one column.
    """

    def __init__(self, source: InputFile, separator: str | None, first_cells: Sequence[Any]) -> None:
        self._given, self._notices, self._separator = source.flags.decimal, source.notices, separator
        self._shown = None  # The decimal mark that those rows prove, as 1,5 does and 1,500 does not.
        if self._given is None and separator != "," and first_cells:
            texts = pc.utf8_trim_whitespace(pa.concat_arrays(list(first_cells)))
            fits = {mark: _fits(texts, mark) for mark in _OTHER_MARK}
            shown = [mark for mark in fits if pc.any(pc.and_not(fits[mark], fits[_OTHER_MARK[mark]])).as_py()]
            self._shown = shown[0] if len(shown) == 1 else None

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
