"""Reads JSON Lines, and plain lines of text."""

import json
import re
from collections.abc import Iterator
from typing import Any

from aiotf._formats.json_tensors import MOST_AXES, bare_input, is_named, parse_float
from aiotf._scoring.binding import FieldBinder
from aiotf._scoring.read.fields import FieldReader, Stored
from aiotf._scoring.read.source import InputFile
from aiotf._scoring.records import Chunk
from aiotf.errors import InvalidArgumentError

# Checking each number is slow, so only lines with an exponent of 100 or more pay for it.
_HUGE_EXPONENT = re.compile(r"e\+?\d{3}")
# A block from a pipe ends where a read does, so a pipe's reads are long enough to fill batches of wide records.
_FILE_READ_BYTES = 1 << 16
_PIPE_READ_BYTES = 1 << 22


def read_jsonl(source: InputFile, binder: FieldBinder) -> Iterator[Chunk]:
    return json_reader(source, binder, "line").chunks(_lines(source, reports_blanks=False), source.done)


def json_reader(source: InputFile, binder: FieldBinder, unit: str) -> FieldReader:
    """For records that are each the text of one JSON value."""
    advice = "Each line must be one JSON value, in UTF-8. For a JSON array or other files, see --format."

    def parse(stored: Stored, fields: dict[str, Any]) -> None:
        value = parse_json(stored.content, advice)
        fields.update(value if is_named(value) else {bare_input(binder.inputs): value})

    return FieldReader(source, binder, unit, parse)


def read_lines(source: InputFile, binder: FieldBinder) -> Iterator[Chunk]:
    def parse(stored: Stored, fields: dict[str, Any]) -> None:
        fields.update(line=stored.place, text=stored.content)

    reader = FieldReader(source, binder.feeding("text", "A line of text"), "line", parse)
    return reader.chunks(_lines(source, reports_blanks=True), source.done)


def _lines(source: InputFile, reports_blanks: bool) -> Iterator[Stored | None]:
    """A blank line is no record. In plain text it may be a missing value, so there the user is told."""
    number = 0
    for text in source.texts(_PIPE_READ_BYTES if source.part.is_pipe else _FILE_READ_BYTES):
        for line in text.split("\n")[:-1]:
            number += 1
            if line and not line.isspace():
                source.notices.record_follows()
                yield Stored(number, len(line), line)
            elif reports_blanks:
                source.notices.empty_rows(1, f"{source.part.label}, line {number}")
        if source.part.is_pipe:
            yield None


def parse_json(text: str, advice: str) -> Any:
    try:
        return json.loads(text.rstrip(), parse_float=parse_float if _HUGE_EXPONENT.search(text.lower()) else None)
    except InvalidArgumentError:
        raise
    except RecursionError:
        raise InvalidArgumentError(f"It is nested too deeply: the limit is {MOST_AXES} levels.") from None
    except ValueError as error:
        cause = f"{error.msg} (column {error.colno})" if isinstance(error, json.JSONDecodeError) else error
        raise InvalidArgumentError(f"{cause}. {advice}") from None
