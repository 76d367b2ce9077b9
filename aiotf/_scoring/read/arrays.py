"""Reads .npy and .npz files, a block at a time. `numpy.load` would hold a whole array, or map it."""

import contextlib
import functools
import math
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from aiotf._formats.json_tensors import bare_input, brief
from aiotf._scoring.binding import FieldBinder, require
from aiotf._scoring.read.source import InputFile
from aiotf._scoring.records import Block, Chunk
from aiotf._values.dtypes import Array
from aiotf.errors import InvalidArgumentError

_UNNAMED = "arr_0"  # from numpy.savez(file, array)
_DAMAGE = (ValueError, EOFError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)
_BLOCK_ROWS = 4096
_BLOCK_BYTES = 1 << 20
_PIECE_BYTES = 1 << 24


def read_npy(source: InputFile, binder: FieldBinder) -> Iterator[Chunk]:
    """Arrays that were appended to the file are read in turn."""
    file: Any = source.content
    with _refusing_damage(".npy"):
        first = array = _StoredArray(file)
        start = 0
        while True:
            for chunk in _read({bare_input(binder.inputs): array}, source, binder, start):
                yield chunk if array.is_by_column else chunk._replace(done=source.done())
            if not file.peek(1):
                return
            start += array.shape[0]
            array = _StoredArray(file)
            if array.shape[1:] != first.shape[1:] or not array.shape:
                raise InvalidArgumentError(
                    f"It holds an array of shape {array.shape} after one of {first.shape}. Give each its own file."
                )


def read_npz(source: InputFile, binder: FieldBinder) -> Iterator[Chunk]:
    with _refusing_damage(".npz"), zipfile.ZipFile(source.content) as archive, contextlib.ExitStack() as stack:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        if list(members) == [_UNNAMED] and _UNNAMED not in binder.inputs and not binder.chosen:
            members = {bare_input(binder.inputs): members[_UNNAMED]}
        names = tuple(members)
        used = [index for slot in binder.bind(names).slots for index in slot.fields]
        used += [require(name, names, "--keep") for name in binder.keep]
        files = {names[index]: stack.enter_context(archive.open(members[names[index]])) for index in set(used)}
        yield from _read({name: _StoredArray(file) for name, file in files.items()}, source, binder, 0)
        for name, file in files.items():
            if file.read(1):
                raise ValueError(f"{brief(name)} is longer than its header says")


@contextlib.contextmanager
def _refusing_damage(suffix: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError:
        raise
    except _DAMAGE as error:
        raise InvalidArgumentError(f"It is damaged, or not a {suffix} file: {error}.") from None


def _read(
    arrays: Mapping[str, "_StoredArray"], source: InputFile, binder: FieldBinder, first_number: int
) -> Iterator[Chunk]:
    counts = {name: array.shape[0] for name, array in arrays.items() if array.shape}
    if not counts:
        raise InvalidArgumentError("It holds no array with a first axis, along which the records lie.")
    if len(set(counts.values())) > 1:
        raise InvalidArgumentError(f"Its arrays differ in their number of rows: {counts}.")
    names = tuple(arrays)
    binding = binder.bind(names)
    source.notices.absent(source.part.label, binding.absent)
    kept = {name: require(name, names, "--keep") for name in binder.keep}

    def decode(columns: list[Array], numbers: range) -> Block:
        errors: dict[int, str] = {}
        values = {slot.name: _joined([columns[index] for index in slot.fields]) for slot in binding.slots}
        batches = binder.batches(binding, values, len(numbers), errors)
        return Block("row", numbers, batches, errors, {name: columns[index].tolist() for name, index in kept.items()})

    total = max(counts.values())
    rows = min(_BLOCK_ROWS, _BLOCK_BYTES // max(1, sum(array.row_bytes for array in arrays.values())))
    size = max(rows // binder.batch_size, 2) * binder.batch_size
    blocks = [array.blocks(total, size) for array in arrays.values()]
    for start, *columns in zip(range(0, total, size), *blocks, strict=True):
        stop = min(start + size, total)
        numbers = range(first_number + start, first_number + stop)
        yield Chunk(len(numbers), stop / total, functools.partial(decode, columns, numbers))


def _joined(columns: list[Array]) -> Array:
    return columns[0] if len(columns) == 1 else np.concatenate([part.reshape(len(part), -1) for part in columns], 1)


class _StoredArray:
    def __init__(self, file: IO[bytes]) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, self.is_by_column, self._dtype = read_header(file)
        self._file = file
        if self._dtype.hasobject:
            raise InvalidArgumentError("It holds pickled objects, which are not read. Save text with .astype(str).")
        if min(self.shape, default=0) < 0:
            raise ValueError(f"its shape is {self.shape}")
        self.row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize

    def blocks(self, total: int, size: int) -> Iterator[Array]:
        """A scalar is repeated for every record."""
        counts = (min(size, total - start) for start in range(0, total, size))
        if not self.shape:
            scalar = self._next(())
            yield from (np.broadcast_to(scalar, count) for count in counts)
        elif self.is_by_column:
            yield from self._blocks_by_column(total, size)
        else:
            yield from (self._next((count, *self.shape[1:])) for count in counts)

    def _next(self, shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, self._dtype, b"".join(self._pieces(math.prod(shape) * self._dtype.itemsize)))

    def _pieces(self, wanted: int) -> Iterator[bytes]:
        """The bytes come in pieces, so that a header which claims too much allocates nothing."""
        while wanted:
            piece = self._file.read(min(wanted, _PIECE_BYTES))
            if not piece:
                raise EOFError("it is cut short")
            wanted -= len(piece)
            yield piece

    def _blocks_by_column(self, total: int, size: int) -> Iterator[Array]:
        """In Fortran order, as pandas gives it, a row is spread over the file. A member of an archive cannot seek."""
        itemsize, row_shape = self._dtype.itemsize, self.shape[1:]
        with tempfile.TemporaryFile() as copy:
            copy.writelines(self._pieces(total * self.row_bytes))
            for start in range(0, total, size):
                count, data = min(size, total - start), bytearray()
                for column in range(math.prod(row_shape)):
                    copy.seek((column * total + start) * itemsize)
                    data += copy.read(count * itemsize)
                yield np.ndarray((count, *row_shape), self._dtype, data, order="F")
