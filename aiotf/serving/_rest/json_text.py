"""JSON with NaN and Infinity. orjson is ten times faster but knows neither, so `json` takes texts that have them."""

import json
from typing import Any

import numpy as np
import orjson

from aiotf._formats.json_tensors import MOST_AXES, parse_float, to_lists
from aiotf.errors import InvalidArgumentError

_PIECE_BYTES = 64 * 1024


def parse(text: bytes, start: int = 0) -> Any:
    """`start` is the offset of `text` in the request's body, for the message of an error."""
    try:
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError as error:
            if "depth" in error.msg:
                raise too_deep() from None
            if b"NaN" not in text and b"Infinity" not in text:
                raise
        # Calling back into Python also lets the loop have the GIL during a long text.
        return json.loads(text, parse_float=parse_float)
    except RecursionError:
        raise too_deep() from None
    except InvalidArgumentError:
        raise
    except ValueError as error:
        where = f", counted from byte {start:,}" if start else ""
        raise InvalidArgumentError(f"The body is not valid JSON: {error}{where}.") from None


def too_deep() -> InvalidArgumentError:
    return InvalidArgumentError(f"The body is nested too deeply: the limit is {MOST_AXES} levels.")


def serialize(value: Any) -> bytes:
    text = orjson.dumps(value, to_lists, orjson.OPT_SERIALIZE_NUMPY)
    if b"null" not in text:  # orjson writes NaN and Infinity as null.
        return text
    # `json` holds the GIL, and so the loop, for seconds on a large output. It gets only the pieces that need it.
    if len(text) > _PIECE_BYTES:
        if isinstance(value, dict):
            return b"{%b}" % b",".join([orjson.dumps(key) + b":" + serialize(item) for key, item in value.items()])
        if isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim):
            step = len(value) * _PIECE_BYTES // len(text)
            if step <= 1:
                return b"[%b]" % b",".join([serialize(item) for item in value])
            return b"[%b]" % b",".join([serialize(value[at : at + step])[1:-1] for at in range(0, len(value), step)])
    return json.dumps(value, default=to_lists, separators=(",", ":")).encode()
