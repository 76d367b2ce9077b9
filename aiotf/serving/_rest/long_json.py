"""Reads a long JSON text in pieces.

Parsed whole, a list of numbers takes fifteen times the memory of its text, and holds the GIL until it is done. So a
long list is only cut up here, between its elements. Each piece is parsed when it is packed into a tensor.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiotf._formats.json_tensors import MOST_AXES
from aiotf._platform import monotonic
from aiotf.errors import DeadlineExceededError, InvalidArgumentError
from aiotf.serving._rest.json_text import parse, too_deep

_PIECE_BYTES = 128 * 1024
_DEEPEST = MOST_AXES + 3  # a tensor may lie in a row, in "instances", in the request

_BLANKS = re.compile(rb"[ \t\r\n]*")
_KEY = re.compile(rb'("[^"]*")[ \t\r\n]*:')
_SCALAR = re.compile(rb'"[^"]*"|[^,\]}]*')
_IS_MARK = bytes(byte in b'[]{},"' for byte in range(256))
_NESTING = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class LongList:
    """An element that is longer than a piece is a piece by itself. Only such an element holds further `LongList`s."""

    def __init__(self, text: bytes, parts: list[slice | list[Any]], deadline: float) -> None:
        self._text = text
        self._deadline = deadline
        self._parts = parts

    def pieces(self) -> Iterator[list[Any]]:
        for part in self._parts:
            require_time_left(self._deadline)
            yield parse(b"[%b]" % self._text[part], part.start) if isinstance(part, slice) else part

    def __repr__(self) -> str:
        return "[...]"


def parse_long(text: bytes, deadline: float = math.inf) -> Any:
    """As `parse`, but that a long list comes as a `LongList`, which is never empty."""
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


def pieces_of(value: list[Any] | LongList) -> Iterator[list[Any]]:
    return value.pieces() if isinstance(value, LongList) else iter([value])


def whole(value: Any) -> Any:
    """With plain lists in place of long ones."""
    return [whole(item) for piece in value.pieces() for item in piece] if type(value) is LongList else value


class _Cutter:
    def __init__(self, text: bytes, deadline: float) -> None:
        self._text = text
        self._deadline = deadline
        # The same length, but every quote that is left begins or ends a string.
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
        parts: list[slice | list[Any]] = []
        members: dict[str, Any] = {}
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
                members[parse(self._text[start : key.end(1)], start)], end = self.value(key.end(), depth + 1)
            elif (end := cut) == start:
                if not is_first or self._plain[end : end + 1] != closer:
                    raise _unexpected(start)
            elif is_list:
                parts.append(slice(start, end))
            else:
                members.update(parse(b"{%b}" % self._text[start:end], start))
            if self._plain[end : end + 1] == closer:
                if not is_list:
                    return members, end + 1
                return LongList(self._text, parts, self._deadline) if parts else [], end + 1
            if self._plain[end : end + 1] != b",":
                raise _unexpected(end)

    def _last_cut(self, start: int) -> int | None:
        """Within a piece from an element's `start`: the end of its container, or else that container's last comma."""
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
