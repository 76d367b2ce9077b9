"""JSON with NaN and Infinity. orjson is ten times faster but knows neither, so `json` takes texts that have them."""

import codecs
import json
from typing import Any

import orjson

from aiotf._json_tensors import MOST_AXES, to_lists
from aiotf.errors import InvalidArgumentError


def parse_request(body: bytes) -> dict[str, Any]:
    try:
        request = _parse(body.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise InvalidArgumentError(f"The body is nested too deeply: the limit is {MOST_AXES} levels.") from None
    except ValueError as error:
        raise InvalidArgumentError(f"The body is not valid JSON: {error}.") from None
    if type(request) is not dict:
        raise InvalidArgumentError('The body must be a JSON object, such as {"instances": [...]}.')
    return request


def _parse(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg:
            raise RecursionError from None
        if b"NaN" not in body and b"Infinity" not in body:
            raise
    return json.loads(body)


def serialize(response: Any) -> bytes:
    text = orjson.dumps(response, to_lists, orjson.OPT_SERIALIZE_NUMPY)
    if b"null" in text:  # how orjson writes what is not finite
        return json.dumps(response, default=to_lists, separators=(",", ":")).encode()
    return text
