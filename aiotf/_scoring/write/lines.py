"""Writes JSON Lines."""

import json
from collections.abc import Mapping
from typing import Any

from aiotf import TensorSpec
from aiotf._formats.json_tensors import encode_output, encode_string, to_lists
from aiotf._scoring.records import ResultNames, Results
from aiotf._scoring.write import Writer


def spelled_out(value: Any) -> Any:
    """JSON has no bytes, times, decimals or UUIDs."""
    if isinstance(value, bytes):
        return encode_string(value, binary=False)
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


to_json = json.JSONEncoder(ensure_ascii=False, default=spelled_out).encode


def values_of(column: Any) -> list[Any]:
    """Of an Arrow array. A time that Python cannot hold, too late or in nanoseconds, comes as text."""
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        if len(column) == 1:
            return list(column.cast("string").to_pylist())
        return [value for at in range(len(column)) for value in values_of(column[at : at + 1])]


def write_jsonl(result_names: ResultNames, specs: Mapping[str, TensorSpec]) -> Writer:
    def encode(results: Results) -> bytes:
        columns = {name: kept if isinstance(kept, list) else values_of(kept) for name, kept in results.kept.items()}
        for name in result_names.outputs:
            good = (value for outputs in results.outputs for value in to_lists(encode_output(name, outputs[name])))
            columns[name] = [None if row in results.errors else next(good) for row in range(results.size)]
        if result_names.error:
            columns[result_names.error] = [results.errors.get(row) for row in range(results.size)]
        rows = ({name: values[row] for name, values in columns.items()} for row in range(results.size))
        return "".join(to_json(row) + "\n" for row in rows).encode()

    return Writer(encode)
