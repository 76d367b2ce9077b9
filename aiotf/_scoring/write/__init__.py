"""The formats that `aiotf predict` writes.

A job only ever appends to one file, so that any length it has recorded is a point to resume from. For JSON Lines that
file is the output. The other formats need to know every row before they can start or end, so the file is a spool,
which becomes the output at the end.
"""

import importlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from aiotf import TensorSpec
from aiotf._scoring.records import ResultNames, Results
from aiotf._util.extras import needs_extra
from aiotf.errors import InvalidArgumentError


class Writer(NamedTuple):
    encode: Callable[[Results], bytes]
    # Reads the spool and writes the output.
    convert: Callable[[IO[bytes], IO[bytes]], None] | None = None


# Format -> the module that has its `write_<format>`. It is imported on use, since some need the `data` extra.
_FORMATS = {"jsonl": "lines", "csv": "tables", "tsv": "tables", "parquet": "tables", "npy": "arrays", "npz": "arrays"}
_JSON_LINES_SUFFIXES = ("", "json", "ndjson", "txt")
ARRAY_FORMATS = ("npy", "npz")


def format_of(path: str | None) -> str:
    suffix = Path(path or "").suffix.lower().removeprefix(".")
    if suffix not in (*_FORMATS, *_JSON_LINES_SUFFIXES):
        raise InvalidArgumentError(f"Cannot write a .{suffix} file. Name the output .{', .'.join(_FORMATS)}.")
    if path is not None and not os.path.basename(path):
        raise InvalidArgumentError(f"The output {path!r} names no file. Give one, such as results.jsonl.")
    return suffix if suffix in _FORMATS else "jsonl"


def writer_of(name: str) -> Callable[[ResultNames, Mapping[str, TensorSpec]], Writer]:
    with needs_extra("data", f"Writing {name}"):
        module = importlib.import_module(f"{__name__}.{_FORMATS[name]}")
    return getattr(module, f"write_{name}")  # type: ignore[no-any-return]
