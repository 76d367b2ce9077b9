"""The formats that `aiotf predict` reads.

A reader is a generator of chunks, and runs on a thread of its own. For the same file it always cuts the same chunks
and batches, so a resumed job rounds its floats as an unbroken one does. It reports a bad record in its block, and
raises only if it cannot tell where the next record starts.
"""

import contextlib
import gzip
import importlib
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from aiotf._scoring.binding import FieldBinder
from aiotf._scoring.read.source import InputFile
from aiotf._scoring.records import Chunk
from aiotf._util.extras import needs_extra
from aiotf.errors import DataLossError, InvalidArgumentError

Reader = Callable[[InputFile, FieldBinder], Iterator[Chunk]]

# Format -> the module that has its `read_<format>`. It is imported on use, since some need the `data` extra.
FORMATS = {
    "jsonl": "lines",
    "csv": "delimited",
    "tsv": "delimited",
    "parquet": "parquet",
    "tfrecord": "tfrecord",
    "lines": "lines",
    "files": "files",
    "npy": "arrays",
    "npz": "arrays",
}
_BY_SUFFIX = {f".{name}": name for name in ("csv", "tsv", "parquet", "tfrecord", "npy", "npz")}
_BY_SUFFIX[".tfrecords"] = "tfrecord"


def format_of(path: str, chosen: str | None) -> str:
    is_folder = path != "-" and os.path.isdir(path)
    name = chosen or _BY_SUFFIX.get(Path(Path(path).name.lower().removesuffix(".gz")).suffix, "jsonl")
    if is_folder and chosen is None and name != "parquet":
        return "files"
    if is_folder and name not in ("files", "parquet"):
        raise InvalidArgumentError(f"{path} is a folder, and --format {name} reads one file.")
    if name == "files" and not is_folder:
        raise InvalidArgumentError(f"--format files reads a folder, and {path} is not one.")
    return name


def reader_of(name: str) -> Reader:
    with needs_extra("data", f"Reading {name}"):
        reader: Reader = getattr(importlib.import_module(f"{__name__}.{FORMATS[name]}"), f"read_{name}")
    return reader


@contextlib.contextmanager
def naming(source: InputFile) -> Iterator[None]:
    """Puts the input's name before a reader's error."""
    try:
        yield
    except (InvalidArgumentError, DataLossError) as error:
        raise InvalidArgumentError(f"{source.label}: {error}") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InvalidArgumentError(f"{source.label} is damaged, or not a gzip file: {error}.") from None
