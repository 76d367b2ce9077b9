"""Reads TFRecord files, in which each record is its length, a checksum of that, its bytes and their checksum."""

import dataclasses
import itertools
import struct
from collections.abc import Iterator
from typing import IO, Any

import google_crc32c

from aiotf._formats.json_tensors import bare_input
from aiotf._scoring import examples
from aiotf._scoring.binding import Binder
from aiotf._scoring.read.fields import FieldReader, Stored
from aiotf._scoring.read.source import Source
from aiotf._scoring.records import Chunk
from aiotf.errors import InvalidArgumentError

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_CHECKSUM_OFFSET = 0xA282EAD8
_MOST_BYTES = 2**31 - 1  # of a protocol buffer
_WHOLE = "record"


def read_tfrecord(source: Source, binder: Binder) -> Iterator[Chunk]:
    if binder.features and not binder.chosen:
        binder = dataclasses.replace(binder, chosen={bare_input(binder.inputs): [_WHOLE]}, features={})
    named = {*binder.keep, *itertools.chain(*binder.chosen.values())}
    needs_features = named != {_WHOLE} or any(
        spec.default is None and name not in binder.chosen for name, spec in binder.inputs.items()
    )

    def parse(stored: Stored, fields: dict[str, Any]) -> None:
        data, checksum = stored.content
        if _checksum(data) != checksum:
            raise InvalidArgumentError("It is damaged: its checksum is wrong.")
        if needs_features:
            fields.update(examples.decode(data))
        if _WHOLE in named:
            fields.setdefault(_WHOLE, data)

    return FieldReader(binder, "record", parse, has_flat_lists=True).chunks(_records(source.open()), source.done)


def _records(file: IO[bytes]) -> Iterator[Stored]:
    for number in itertools.count():
        header = file.read(_HEADER.size)
        if not header:
            return
        size, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
        if len(header) == _HEADER.size and (checksum != _checksum(header[:8]) or size > _MOST_BYTES):
            hint = ", or this is not a TFRecord file. A gzipped one must be named .gz" if number == 0 else ""
            raise InvalidArgumentError(f"The length of record {number} is damaged{hint}.")
        data = file.read(size) if len(header) == _HEADER.size else b""
        footer = file.read(_FOOTER.size)
        if len(footer) < _FOOTER.size:
            raise InvalidArgumentError(f"It is cut short in record {number}.")
        yield Stored(number, size, (data, *_FOOTER.unpack(footer)))


def _checksum(data: bytes) -> int:
    """The format stores a CRC-32C that is rotated and offset."""
    crc: int = google_crc32c.value(data)  # type: ignore[no-untyped-call, unused-ignore]
    return ((crc >> 15 | crc << 17) + _CHECKSUM_OFFSET) % 2**32
