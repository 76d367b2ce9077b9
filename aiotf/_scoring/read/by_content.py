"""Chooses the reader for a name that several formats go by. Whatever can be JSON Lines is read as that."""

import json
import re
from collections.abc import Iterator

from aiotf._formats.json_tensors import bare_input
from aiotf._scoring.binding import FieldBinder, record_shape
from aiotf._scoring.read import reader_of
from aiotf._scoring.read.json_array import read_json_array
from aiotf._scoring.read.lines import read_jsonl
from aiotf._scoring.read.source import InputFile
from aiotf._scoring.records import Chunk
from aiotf.errors import InvalidArgumentError

_LINES_TO_JUDGE_BY = 32
_OBJECT_IN_ARRAY = re.compile(r'\s*\[\s*\{(?!\s*"b64")')


def read_json(source: InputFile, binder: FieldBinder) -> Iterator[Chunk]:
    """A .json file holds one array of records, or JSON Lines as Spark writes them."""
    if not _is_array(source.peek_text(), binder):
        return read_jsonl(source, binder)
    source.notices.correction = "it took a JSON array for JSON Lines"
    return read_json_array(source, binder)


def read_unknown(source: InputFile, binder: FieldBinder) -> Iterator[Chunk]:
    """A .txt file, say, holds JSON or Excel's tab-separated text."""
    flags = source.flags
    if not (flags.columns or flags.decimal or flags.quoting or _is_table(_first_lines(source.peek_text()), binder)):
        return read_json(source, binder)
    source.notices.correction = "it took a table for JSON Lines"
    return reader_of("tsv")(source, binder)


def _first_lines(head: str) -> list[str]:
    return re.findall(r"\S[^\r\n]*", head)[:_LINES_TO_JUDGE_BY]


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _is_table(lines: list[str], binder: FieldBinder) -> bool:
    # A title may pass for JSON, as 2024 does. A line of JSON is never a header with tabs.
    if any("\t" in line and any(map(binder.wants, line.split("\t"))) for line in lines):
        return True
    # A long line of JSON may be cut off by the end of the head, even within a string.
    others = [line for line in lines if not (line.startswith(("{", "[")) or _is_json(line) or _is_json(line + '"'))]
    if not others or others[0] != lines[0]:
        return False
    names = (name.strip(' "') for line in others for name in re.split("[,;|]", line))
    return any("\t" in line for line in others) or any(map(binder.wants, names))


def _is_array(head: str, binder: FieldBinder) -> bool:
    """A line such as [1, 2] is one record if the model takes vectors, and two if it takes numbers."""
    first, second, third, *_ = [*_first_lines(head), "", "", ""]
    if not first.startswith("[") or (_is_json(second) and not third.startswith(("]", ","))):
        return False
    if _OBJECT_IN_ARRAY.match(head):
        return True
    if second:
        return not _is_json(first)
    try:
        shape = record_shape(binder.inputs[bare_input(binder.inputs)])
    except InvalidArgumentError:
        return True  # A bare list could not be a record.
    depth = first[: len(first) - len(first.lstrip("[ \t"))].count("[")
    return shape is not None and depth > (0 if set(shape) == {1} else len(shape))
