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
    def parse(stored: Stored, fields: dict[str, Any]) -> None:
        value = parse_json(stored.content, "Each line must be one JSON value, in UTF-8. For other files, see --format.")
        fields.update(value if is_named(value) else {bare_input(binder.inputs): value})

    return FieldReader(binder, "line", parse).chunks(_lines(source), source.done)


def read_lines(source: InputFile, binder: FieldBinder) -> Iterator[Chunk]:
    def parse(stored: Stored, fields: dict[str, Any]) -> None:
        fields.update(line=stored.place, text=stored.content)

    return FieldReader(binder.feeding("text", "A line of text"), "line", parse).chunks(_lines(source), source.done)


def _lines(source: InputFile) -> Iterator[Stored | None]:
    number = 0
    for text in source.texts(_PIPE_READ_BYTES if source.is_pipe else _FILE_READ_BYTES):
        for line in text.split("\n")[:-1]:
            number += 1
            if line and not line.isspace():
                yield Stored(number, len(line), line)
        if source.is_pipe:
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
