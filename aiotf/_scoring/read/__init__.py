"""The formats that `aiotf predict` reads.

A reader is a generator of the chunks of one file, and runs on a thread of its own. For the same file it always cuts
the same chunks and batches, so a resumed job rounds its floats as an unbroken one does. It reports a bad record in its
block, and raises only if it cannot tell where the next record starts.
"""

import importlib
import os
import re
from collections.abc import Callable, Iterator

from aiotf._scoring.binding import FieldBinder
from aiotf._scoring.read.source import InputFile
from aiotf._scoring.records import Chunk
from aiotf._util.extras import needs_extra
from aiotf.errors import InvalidArgumentError

Reader = Callable[[InputFile, FieldBinder], Iterator[Chunk]]

# Format -> the module that has its `read_<format>`. It is imported on use, since some need the `data` extra.
FORMATS = {
    "jsonl": "lines",
    "json": "by_content",
    "csv": "delimited",
    "tsv": "delimited",
    "parquet": "parquet",
    "tfrecord": "tfrecord",
    "lines": "lines",
    "files": "files",
    "npy": "arrays",
    "npz": "arrays",
}
UNKNOWN = "unknown"  # The format of a file whose name says nothing. Its first lines show whether it is JSON or a table.
TABLE_FORMATS = ("csv", "tsv", UNKNOWN)
TEXT_FORMATS = (*TABLE_FORMATS, "jsonl", "json", "lines")

_BY_SUFFIX = {name: name for name in FORMATS if name not in ("lines", "files")}
_BY_SUFFIX |= {"tfrecords": "tfrecord", "ndjson": "jsonl"}
_REMEDIES = {
    "a workbook. Save its sheet as CSV": ("xlsx", "xlsm", "xlsb", "xls", "ods", "numbers"),
    "an archive. Unpack it, and name the files in it": ("zip", "tar", "tgz", "7z", "rar"),
    "compressed, but not with gzip. Decompress it": ("bz2", "xz", "zst", "lz4", "snappy", "deflate"),
    "in a format that aiotf does not read. Convert it to Parquet": ("arrow", "feather", "avro", "orc"),
}
_CONTROL_BYTES = re.compile(rb"[\0-\x08]")


def suffix_of(path: str) -> str:
    """It looks past .gz and a shard's number, so it is "tfrecord" for TFX's data_tfrecord-00000-of-00002.gz."""
    name = re.sub(r"(-\d+-of-\d+)?(\.gz)?$", "", os.path.basename(os.path.normpath(path)).lower())
    return "tfrecord" if name.endswith("_tfrecord") else os.path.splitext(name)[1][1:]


def format_of(path: str, chosen: str | None, is_regular: bool, is_encoded: bool) -> str:
    """Of one file. `chosen` is --format, and `is_encoded` says whether --encoding is given."""
    suffix = suffix_of(path)
    remedy = next((text for text, suffixes in _REMEDIES.items() if suffix in suffixes), None)
    if remedy and chosen in TEXT_FORMATS and is_regular and not is_encoded:
        with open(path, "rb") as file:  # Some programs save tab-separated text as .xls.
            is_refused = bool(_CONTROL_BYTES.search(file.read(1024)))
    else:
        is_refused = chosen is None
    if remedy and is_refused:
        raise InvalidArgumentError(f"{path} is {remedy}.")
    return chosen or _BY_SUFFIX.get(suffix, UNKNOWN if is_regular else "jsonl")


def reader_of(name: str) -> Reader:
    with needs_extra("data", f"Reading {name}"):
        module = importlib.import_module(f"{__name__}.{FORMATS.get(name, 'by_content')}")
    reader: Reader = getattr(module, f"read_{name}")
    return reader
