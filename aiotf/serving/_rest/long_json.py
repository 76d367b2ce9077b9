"""Reads a long JSON text in pieces.

Parsed whole, a list of numbers takes fifteen times the memory of its text, and holds the GIL until it is done. So a
long list or object is only cut up here, between its elements. Each piece is parsed when its turn comes, and then
packed into a tensor or dropped.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from aiotf._formats.json_tensors import MOST_AXES
from aiotf._platform import monotonic
from aiotf.errors import DeadlineExceededError, InvalidArgumentError
from aiotf.serving._rest.json_text import parse, too_deep

_Piece = TypeVar("_Piece")

_PIECE_BYTES = 128 * 1024
_DEEPEST = MOST_AXES + 3  # A tensor's lists may lie in 3 more containers: a row, "instances" and the request.

_BLANKS = re.compile(rb"[ \t\r\n]*")
_KEY = re.compile(rb'("[^"]*")[ \t\r\n]*:')
_SCALAR = re.compile(rb'"[^"]*"|[^,\]}]*')
_IS_MARK = bytes(byte in b'[]{},"' for byte in range(256))
_NESTING = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class _Long(Generic[_Piece]):
    """A container, cut into pieces of 128 KiB. A longer element is a piece by itself, and may be a `_Long` too."""

    brackets: bytes

    def __init__(self, text: bytes, parts: list[slice | _Piece], deadline: float) -> None:
        self._text = text
        self._deadline = deadline
        self._parts = parts

    def pieces(self) -> Iterator[_Piece]:
        for part in self._parts:
            require_time_left(self._deadline)
            yield parse(self.brackets % self._text[part], part.start) if isinstance(part, slice) else part

    def __repr__(self) -> str:
        return (self.brackets % b"...").decode()


class LongList(_Long[list[Any]]):
    brackets = b"[%b]"


class LongObject(_Long[dict[str, Any]]):
    brackets = b"{%b}"


def parse_long(text: bytes, deadline: float = math.inf) -> Any:
    """As `parse`, but that a long list or object comes as a `LongList` or `LongObject`, which is never empty."""
    if len(text) <= _PIECE_BYTES:
        return parse(text)
    cutter = _Cutter(text, deadline)
    value, end = cutter.value(0, 0)
    if end != len(text):
        raise _unexpected(end)
    return value


def require_time_left(deadline: float) -> None:
    if monotonic() > deadline:
        raise DeadlineExceededError("The request could not be read within the timeout. Send fewer rows in one.")


def pieces_of(value: Any) -> Iterator[Any]:
    """The pieces of a list or an object. One that is not long is its own only piece."""
    return value.pieces() if isinstance(value, _Long) else iter([value])


def with_keys(value: Any, keys: Iterable[str] = ()) -> Any:
    """A long object as a dict of just `keys`, "b64" and the first other key, which is enough to refuse it by.

    Any other value comes back as it is.
    """
    if type(value) is not LongObject:
        return value
    members: dict[str, Any] = {}
    wanted, has_other = {*keys, "b64"}, False
    for piece in value.pieces():
        for key in piece:
            if key in wanted:
                members[key] = piece[key]
            elif not has_other:
                members[key], has_other = None, True
    return members


def whole(value: Any) -> Any:
    """A tensor's value, with plain lists and dicts in place of long ones."""
    return [whole(item) for piece in value.pieces() for item in piece] if type(value) is LongList else with_keys(value)


class _Cutter:
    def __init__(self, text: bytes, deadline: float) -> None:
        self._text = text
        self._deadline = deadline
        # The text with its escapes blanked out, so that offsets stay and every quote begins or ends a string.
        self._plain = text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text

    def value(self, start: int, depth: int) -> tuple[Any, int]:
        """The value at `start`, and where the next thing after it begins."""
        start = self._end_of(_BLANKS, start)
        if self._plain[start : start + 1] in (b"[", b"{"):
            value, end = self._container(start, depth)
        else:
            end = self._end_of(_SCALAR, start)
            value = parse(self._text[start:end], start)
        return value, self._end_of(_BLANKS, end)

    def _container(self, opening: int, depth: int) -> tuple[Any, int]:
        if depth == _DEEPEST:
            raise too_deep()
        is_list = self._plain[opening] == ord("[")
        closer = b"]" if is_list else b"}"
        parts: list[Any] = []
        end = opening
        while True:
            require_time_left(self._deadline)
            is_first, start = end == opening, self._end_of(_BLANKS, end + 1)
            cut = self._last_cut(start)
            if cut is None and is_list:
                element, end = self.value(start, depth + 1)
                parts.append([element])
            elif cut is None:
                if not (key := _KEY.match(self._plain, start)):
                    raise _unexpected(start)
                element, end = self.value(key.end(), depth + 1)
                parts.append({parse(self._text[start : key.end(1)], start): element})
            elif (end := cut) == start:
                if not is_first or self._plain[end : end + 1] != closer:
                    raise _unexpected(start)
            else:
                parts.append(slice(start, end))
            if self._plain[end : end + 1] == closer:
                if not parts:
                    return [] if is_list else {}, end + 1
                return (LongList if is_list else LongObject)(self._text, parts, self._deadline), end + 1
            if self._plain[end : end + 1] != b",":
                raise _unexpected(end)

    def _last_cut(self, start: int) -> int | None:
        """Where the piece from `start` ends: at its container's end or last comma. None if neither is near."""
        window = self._plain[start : start + _PIECE_BYTES]
        places = np.flatnonzero(np.frombuffer(window.translate(_IS_MARK), np.bool_))
        marks = np.frombuffer(window, np.uint8)[places]
        if b'"' in window:
            outside_strings = ~np.logical_xor.accumulate(marks == ord('"'))
            places, marks = places[outside_strings], marks[outside_strings]
        depths = np.cumsum(_NESTING[marks], dtype=np.int32)
        if len(closers := places[depths < 0]):
            return start + int(closers[0])
        commas = places[(depths == 0) & (marks == ord(","))]
        return start + int(commas[-1]) if len(commas) else None

    def _end_of(self, pattern: re.Pattern[bytes], start: int) -> int:
        match = pattern.match(self._plain, start)
        assert match  # each of the patterns may match nothing
        return match.end()


def _unexpected(place: int) -> InvalidArgumentError:
    return InvalidArgumentError(f"The body is not valid JSON: it is broken or cut short at byte {place:,}.")
