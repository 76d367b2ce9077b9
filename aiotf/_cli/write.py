"""Writes results as JSON Lines, .npy or .npz, to a file that appears only when it is whole."""

import contextlib
import json
import os
import secrets
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from aiotf import DType, TensorSpec
from aiotf._cli.records import Columns
from aiotf._json_tensors import encode_output, to_lists
from aiotf.errors import InvalidArgumentError

# Takes the outputs of so many records, along their first axes.
Write = Callable[[Columns, int], None]


@contextlib.contextmanager
def open_whole(path: str | None) -> Iterator[IO[bytes]]:
    """None and "-" are standard output."""
    if path is None or path in ("-", "/dev/stdout"):
        yield sys.stdout.buffer
    elif os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must not be replaced
        with open(path, "wb") as file:
            yield file
    else:
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")
        try:
            with open(partial, "xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        except OSError as error:
            if error.filename == str(partial):
                error.filename = path
            raise
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


@contextlib.contextmanager
def write_lines(file: IO[bytes], outputs: Mapping[str, TensorSpec]) -> Iterator[Write]:
    def write(columns: Columns, count: int) -> None:
        lists = {name: to_lists(encode_output(name, column)) for name, column in columns.items()}
        rows = ({name: values[index] for name, values in lists.items()} for index in range(count))
        file.write("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
        file.flush()

    yield write


@contextlib.contextmanager
def write_npy(file: IO[bytes], outputs: Mapping[str, TensorSpec]) -> Iterator[Write]:
    if len(outputs) != 1:
        raise InvalidArgumentError(f"A .npy file holds one array, but the outputs are {list(outputs)}. Write a .npz.")
    with _spooling(file, outputs, lambda name: contextlib.nullcontext(file)) as write:
        yield write


@contextlib.contextmanager
def write_npz(file: IO[bytes], outputs: Mapping[str, TensorSpec]) -> Iterator[Write]:
    # On a failure the archive's index is written too, but only to a file that is then removed.
    with (
        zipfile.ZipFile(file, "w") as archive,
        _spooling(file, outputs, lambda name: archive.open(f"{name}.npy", "w", force_zip64=True)) as write,
    ):
        yield write


@contextlib.contextmanager
def _spooling(
    file: IO[bytes],
    outputs: Mapping[str, TensorSpec],
    open_array: Callable[[str], contextlib.AbstractContextManager[IO[bytes]]],
) -> Iterator[Write]:
    """An array's header states its length, so its rows wait in a nameless file until the last is known."""

    def write(columns: Columns, count: int) -> None:
        for name, column in columns.items():
            spools[name].add(column)

    # Beside the output, since the system's temporary folder may be in memory.
    folder = os.path.dirname(file.name) if os.path.isfile(file.name) else None
    with contextlib.ExitStack() as stack:
        spools = {
            name: _Spool(name, spec, stack.enter_context(tempfile.TemporaryFile(dir=folder)))
            for name, spec in outputs.items()
        }
        yield write
        for name, spool in spools.items():
            with open_array(name) as destination:
                spool.save(destination)


class _Spool:
    def __init__(self, name: str, spec: TensorSpec, file: IO[bytes]) -> None:
        if spec.dtype is DType.string:
            raise InvalidArgumentError(f"The output {name!r} holds strings, which NumPy would pickle. Write a .jsonl.")
        self._name = name
        self._file = file
        self._dtype = np.dtype(np.float32) if spec.dtype is DType.bfloat16 else spec.dtype.numpy
        self._rows = 0
        self._row_shape = tuple(size or 0 for size in (spec.shape or ())[1:])

    def add(self, rows: NDArray[Any]) -> None:
        if self._rows and rows.shape[1:] != self._row_shape:
            raise InvalidArgumentError(
                f"The output {self._name!r} changes shape from {self._row_shape} to {rows.shape[1:]}, so it is not "
                "one array. Write a .jsonl."
            )
        self._rows += len(rows)
        self._row_shape = rows.shape[1:]
        self._file.write(rows.astype(self._dtype, copy=False).tobytes())

    def save(self, destination: IO[bytes]) -> None:
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._rows, *self._row_shape)}
        npy.write_array_header_1_0(destination, header)
        self._file.seek(0)
        shutil.copyfileobj(self._file, destination)
