"""Reads .npy and .npz files, a batch at a time. `numpy.load` would hold a whole array, or map it."""

import contextlib
import math
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from aiotf import TensorSpec
from aiotf._cli.records import Records
from aiotf._json_tensors import bare_input, require_input
from aiotf.errors import InvalidArgumentError

_UNNAMED = "arr_0"  # from numpy.savez(file, array)
_DAMAGE = (ValueError, EOFError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def read_npy(file: IO[bytes], label: str, inputs: Mapping[str, TensorSpec], size: int) -> Iterator[Records]:
    with _naming(label, ".npy"):
        yield from _read({bare_input(inputs): file}, size)


def read_npz(file: IO[bytes], label: str, inputs: Mapping[str, TensorSpec], size: int) -> Iterator[Records]:
    with _naming(label, ".npz"), zipfile.ZipFile(file) as archive, contextlib.ExitStack() as stack:
        files = {name.removesuffix(".npy"): stack.enter_context(archive.open(name)) for name in archive.namelist()}
        if list(files) == [_UNNAMED] and _UNNAMED not in inputs:
            files = {bare_input(inputs): files[_UNNAMED]}
        for name in files:
            require_input(name, inputs)
        yield from _read(files, size)


@contextlib.contextmanager
def _naming(label: str, suffix: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{label}: {error}") from None
    except _DAMAGE as error:
        raise InvalidArgumentError(f"{label} is damaged, or not a {suffix} file: {error}.") from None


def _read(files: Mapping[str, IO[bytes]], size: int) -> Iterator[Records]:
    arrays = {name: _StoredArray(file) for name, file in files.items()}
    counts = {name: array.shape[0] for name, array in arrays.items() if array.shape}
    if not counts:
        raise InvalidArgumentError("It holds no array with a first axis, along which the records lie.")
    if len(set(counts.values())) > 1:
        raise InvalidArgumentError(f"Its arrays differ in their number of rows: {counts}.")
    total = max(counts.values())
    batches = [array.batches(total, size) for array in arrays.values()]
    for start, *columns in zip(range(0, total, size), *batches, strict=True):
        stop = min(start + size, total)
        yield Records(dict(zip(arrays, columns, strict=True)), "row", range(start, stop), stop / total)


class _StoredArray:
    def __init__(self, file: IO[bytes]) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._by_column, self._dtype = read_header(file)
        self._file = file
        if self._dtype.hasobject:
            raise InvalidArgumentError("It holds pickled objects, which are not read. Save text with .astype(str).")
        if min(self.shape, default=0) < 0:
            raise ValueError(f"its shape is {self.shape}")

    def batches(self, total: int, size: int) -> Iterator[NDArray[Any]]:
        """A scalar is repeated for every record."""
        counts = (min(size, total - start) for start in range(0, total, size))
        if not self.shape:
            scalar = self._next(())
            yield from (np.broadcast_to(scalar, count) for count in counts)
        elif self._by_column:
            yield from self._batches_by_column(total, size)
        else:
            yield from (self._next((count, *self.shape[1:])) for count in counts)

    def _next(self, shape: tuple[int, ...]) -> NDArray[Any]:
        # In pieces, so that a header which claims too much allocates nothing.
        data, wanted = bytearray(), math.prod(shape) * self._dtype.itemsize
        while len(data) < wanted:
            piece = self._file.read(min(wanted - len(data), 1 << 24))
            if not piece:
                raise EOFError("it is cut short")
            data += piece
        return np.ndarray(shape, self._dtype, data)

    def _batches_by_column(self, total: int, size: int) -> Iterator[NDArray[Any]]:
        """In Fortran order, as pandas gives it, a row is spread over the file. A member of an archive cannot seek."""
        itemsize, row_shape = self._dtype.itemsize, self.shape[1:]
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(self._file, copy)
            if copy.tell() < math.prod(self.shape) * itemsize:
                raise EOFError("it is cut short")
            for start in range(0, total, size):
                count, data = min(size, total - start), bytearray()
                for column in range(math.prod(row_shape)):
                    copy.seek((column * total + start) * itemsize)
                    data += copy.read(count * itemsize)
                yield np.ndarray((count, *row_shape), self._dtype, data, order="F")
