"""TFRecord files, in which each record is its length, a checksum of that, its bytes and their checksum."""

import itertools
import struct
from collections.abc import Callable, Iterator
from typing import IO

from aiotf.errors import DataLossError

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_CHECKSUM_OFFSET = 0xA282EAD8
_MOST_BYTES = 2**31 - 1  # of a protocol buffer


def read_records(file: IO[bytes], crc32c: Callable[[bytes], int] | None = None) -> Iterator[bytes | None]:
    """Each record, or None for one whose checksum is wrong. Raises if it cannot tell where the next one starts.

    Checksums are verified only if `crc32c` is given, since the standard library has no such function.
    """

    def matches(data: bytes, checksum: int) -> bool:
        if crc32c is None:
            return True
        crc = crc32c(data)  # The format stores it rotated and offset.
        return ((crc >> 15 | crc << 17) + _CHECKSUM_OFFSET) % 2**32 == checksum

    for number in itertools.count():
        header = file.read(_HEADER.size)
        if not header:
            return
        size, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
        if len(header) == _HEADER.size and (size > _MOST_BYTES or not matches(header[:8], checksum)):
            hint = ", or this is not a TFRecord file. A gzipped one must be named .gz" if number == 0 else ""
            raise DataLossError(f"The length of record {number} is damaged{hint}.")
        data = file.read(size) if len(header) == _HEADER.size else b""
        footer = file.read(_FOOTER.size)
        if len(footer) < _FOOTER.size:
            raise DataLossError(f"It is cut short in record {number}.")
        yield data if matches(data, *_FOOTER.unpack(footer)) else None
