"""Reads files, such as a folder's, each of which is one record."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aiotf._scoring.binding import FieldBinder
from aiotf._scoring.read.fields import FieldReader, Stored
from aiotf._scoring.read.source import InputFile
from aiotf._scoring.records import Chunk
from aiotf.errors import InvalidArgumentError


def read_files(source: InputFile, binder: FieldBinder) -> Iterator[Chunk]:
    listed = 0

    def records() -> Iterator[Stored]:
        nonlocal listed
        for name, file in source.part.members:
            listed += 1
            path, size = Path(file), 0
            with contextlib.suppress(OSError):  # reading it will say what is wrong
                size = path.stat().st_size
            yield Stored(os.fsencode(name).decode(errors="backslashreplace"), size, path)

    reader = FieldReader(source, binder.feeding("bytes", "A file's bytes"), "file", _read)
    return reader.chunks(records(), lambda: listed / len(source.part.members))


def _read(stored: Stored, fields: dict[str, Any]) -> None:
    fields["path"] = stored.place
    try:
        if not stored.content.is_file():
            raise InvalidArgumentError("It is not a regular file.")
        fields["bytes"] = stored.content.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"{error.strerror}.") from None
