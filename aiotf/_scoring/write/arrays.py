"""Writes .npy and .npz. Their spool is a series of .npy arrays: some rows of each output in turn, again and again."""

import io
import itertools
import math
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np
from numpy.lib import format as npy

from aiotf import DType, TensorSpec
from aiotf._scoring.records import ResultNames, Results
from aiotf._scoring.write import Writer
from aiotf.errors import InvalidArgumentError


def write_npy(result_names: ResultNames, specs: Mapping[str, TensorSpec]) -> Writer:
    if len(specs) != 1:
        raise InvalidArgumentError(f"A .npy file holds one array, but the outputs are {list(specs)}. Write a .npz.")
    arrays = _Arrays(specs)
    return Writer(arrays.encode, lambda spool, file: arrays.save(next(iter(specs)), spool, file))


def write_npz(result_names: ResultNames, specs: Mapping[str, TensorSpec]) -> Writer:
    arrays = _Arrays(specs)

    def convert(spool: IO[bytes], file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for name in specs:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    arrays.save(name, spool, member)

    return Writer(arrays.encode, convert)


class _Arrays:
    def __init__(self, specs: Mapping[str, TensorSpec]) -> None:
        for name, spec in specs.items():
            if spec.dtype is DType.string:
                raise InvalidArgumentError(
                    f"The output {name!r} holds strings, which NumPy would pickle. Write a .jsonl."
                )
        self._specs = specs
        self._dtypes = {
            name: np.dtype(np.float32) if spec.dtype is DType.bfloat16 else spec.dtype.numpy
            for name, spec in specs.items()
        }
        self._row_shapes: dict[str, tuple[int, ...]] = {}

    def encode(self, results: Results) -> bytes:
        spool = io.BytesIO()
        for name, dtype in self._dtypes.items() if results.outputs else ():
            parts = [outputs[name] for outputs in results.outputs]
            for part in parts:
                self._require_one_shape(name, part.shape)
            np.save(spool, np.ascontiguousarray(np.concatenate(parts), dtype))
        return spool.getvalue()

    def save(self, name: str, spool: IO[bytes], file: IO[bytes]) -> None:
        rows = sum(count for count, _ in self._parts(name, spool))
        declared = tuple(size or 0 for size in (self._specs[name].shape or ())[1:])
        shape = (rows, *self._row_shapes.get(name, declared))
        npy.write_array_header_1_0(file, {"descr": self._dtypes[name].str, "fortran_order": False, "shape": shape})
        for _, size in self._parts(name, spool):
            file.write(spool.read(size))

    def _parts(self, name: str, spool: IO[bytes]) -> Iterator[tuple[int, int]]:
        """The rows and the bytes of each part of that output, with the spool at the start of those bytes."""
        end, position = spool.seek(0, io.SEEK_END), 0
        for owner in itertools.cycle(self._specs):
            if spool.seek(position) == end:
                return
            npy.read_magic(spool)
            shape, _, dtype = npy.read_array_header_1_0(spool)
            size = math.prod(shape) * dtype.itemsize
            position = spool.tell() + size
            if owner == name:
                self._require_one_shape(name, shape)
                yield shape[0], size

    def _require_one_shape(self, name: str, shape: tuple[int, ...]) -> None:
        first = self._row_shapes.setdefault(name, shape[1:])
        if shape[1:] != first:
            raise InvalidArgumentError(
                f"The output {name!r} changes shape from {first} to {shape[1:]}, so it is not one array. "
                "Write a .jsonl."
            )
