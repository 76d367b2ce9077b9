"""Reads JSON Lines, a batch at a time."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from aiotf import Error, TensorSpec
from aiotf._cli.records import Columns, Records
from aiotf._json_tensors import MOST_AXES, decode_inputs, parse_float
from aiotf.errors import InvalidArgumentError

# Checking each number is slow, so only lines with an exponent of 100 or more pay for it.
_HUGE_EXPONENT = re.compile(r"e\+?\d{3}")


def read_lines(file: IO[bytes], label: str, inputs: Mapping[str, TensorSpec], size: int) -> Iterator[Records]:
    """Only neighbours with the same shapes share a batch. The records before a bad one are still given."""
    total = os.fstat(file.fileno()).st_size if file.seekable() else 0
    batch: dict[int, Columns] = {}
    batch_shapes = None

    def flush() -> Iterator[Records]:
        if batch:
            numbers, rows = list(batch), list(batch.values())
            batch.clear()
            columns = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
            yield Records(columns, "line", numbers, file.tell() / total if total else None)

    # A byte that is not UTF-8 gets through, to be refused with its line's number.
    with open(file.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = _parse(line, inputs)
            except Error as error:
                yield from flush()
                raise InvalidArgumentError(f"{label}, line {number}: {error}") from None
            shapes = {name: array.shape for name, array in record.items()}
            if shapes != batch_shapes:
                yield from flush()
            batch[number], batch_shapes = record, shapes
            if len(batch) == size:
                yield from flush()
        yield from flush()


def _parse(line: str, inputs: Mapping[str, TensorSpec]) -> Columns:
    try:
        value = json.loads(line.rstrip(), parse_float=parse_float if _HUGE_EXPONENT.search(line.lower()) else None)
    except InvalidArgumentError:
        raise
    except RecursionError:
        raise InvalidArgumentError(f"It is nested too deeply: the limit is {MOST_AXES} levels.") from None
    except ValueError as error:
        cause = f"{error.msg} (column {error.colno})" if isinstance(error, json.JSONDecodeError) else error
        raise InvalidArgumentError(f"{cause}. Each line must be one JSON value, in UTF-8.") from None
    return decode_inputs(value, inputs)
