"""Reads a JSON array of records, an item at a time. `json.load` would hold them all."""

import itertools
import json
import re
from collections.abc import Iterator

from aiotf._scoring.binding import FieldBinder
from aiotf._scoring.read.fields import Stored
from aiotf._scoring.read.lines import json_reader
from aiotf._scoring.read.source import InputFile
from aiotf._scoring.records import Chunk
from aiotf.errors import InvalidArgumentError

_READ_BYTES = 1 << 16
# A value that ends this near the end of the text read so far may go on, as "1." may in "1.5e3". So may an error.
_MARGIN = 16
_NOT_SPACE = re.compile(r"\S")


def read_json_array(source: InputFile, binder: FieldBinder) -> Iterator[Chunk]:
    return json_reader(source, binder, "item").chunks(_Scanner(source).items(), source.done)


class _Scanner:
    def __init__(self, source: InputFile) -> None:
        self._source = source
        self._text, self._at = "", 0
        self._decode = json.JSONDecoder().raw_decode

    def items(self) -> Iterator[Stored]:
        self._take("[")
        for number in () if self._take("]") else itertools.count():
            text = self._value(number)
            yield Stored(number, len(text), text)
            if self._take("]"):
                break
            if not self._take(","):
                raise InvalidArgumentError(f"Its JSON array is cut short, or lacks a comma, after item {number}.")
        if self._next_character():
            raise InvalidArgumentError("More follows its JSON array. If each line is a record, pass --format jsonl.")

    def _read_more(self) -> bool:
        """The reads double while one item grows, so that it is not parsed again and again."""
        more = self._source.read_text(max(_READ_BYTES, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _next_character(self) -> str:
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found.group()

    def _take(self, character: str) -> bool:
        is_next = self._next_character() == character
        self._at += is_next
        return is_next

    def _value(self, number: int) -> str:
        self._next_character()
        while True:
            try:
                end = self._decode(self._text, self._at)[1]
            except json.JSONDecodeError as error:
                may_go_on = error.pos >= len(self._text) - _MARGIN or error.msg.startswith("Unterminated")
                if not (may_go_on and self._read_more()):
                    raise InvalidArgumentError(f"Item {number} of its JSON array is malformed: {error.msg}.") from None
            except (ValueError, RecursionError) as error:
                raise InvalidArgumentError(f"Item {number} of its JSON array cannot be read: {error}.") from None
            else:
                if end < len(self._text) - _MARGIN or not self._read_more():
                    start, self._at = self._at, end
                    return self._text[start:end]
