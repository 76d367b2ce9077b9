"""TF Serving's mapping between parsed JSON and tensors, for the server and the command line."""

import base64
import itertools
import math
import reprlib
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotf._formats.specs import Spec
from aiotf._values.dtypes import DType
from aiotf.errors import InvalidArgumentError, UnimplementedError

MOST_AXES = 32  # NumPy 1's limit
_EXACT_IN_FLOAT64 = 2**53
_FLOAT_CODES = {DType.float16: "e", DType.bfloat16: "f", DType.float32: "f"}
_FLOAT_CODES |= dict.fromkeys((DType.float64, DType.complex64, DType.complex128), "d")


def brief(value: Any) -> str:
    """A user's value for a message: quoted, on one line, and short."""
    return repr(value[:80]) if isinstance(value, str) else reprlib.repr(value)[:200]


def parse_float(text: str) -> float:
    """The `parse_float` of a JSON decoder, which on its own reads 1e999 as Infinity."""
    number = float(text)
    if math.isinf(number):
        raise InvalidArgumentError(f"The number {text[:80]} is too large for any float.")
    return number


def is_named(value: Any) -> bool:
    """Whether it holds inputs by name. The only other object is a binary value."""
    return type(value) is dict and not (len(value) == 1 and type(value.get("b64")) is str)


def bare_input(inputs: Mapping[str, Spec]) -> str:
    """The input that a value without a name is for."""
    names = list(inputs)
    if len(names) > 1:
        names = [name for name in names if inputs[name].default is None]
    if len(names) != 1:
        raise InvalidArgumentError(f"The inputs must be given by name. The signature takes {list(inputs)}.")
    return names[0]


def require_input(name: str, inputs: Mapping[str, Spec]) -> Spec:
    if name not in inputs:
        raise InvalidArgumentError(f"Unknown input {brief(name)}. The signature takes {list(inputs)}.")
    return inputs[name]


def decode_inputs(value: Any, inputs: Mapping[str, Spec]) -> dict[str, NDArray[Any]]:
    """From an object of tensors by name, or from one tensor."""
    if not is_named(value):
        value = {bare_input(inputs): value}
    return {
        name: decode_tensor(tensor, require_input(name, inputs).dtype, f"The input {name!r}")
        for name, tensor in value.items()
    }


def flatten(value: Any, label: str) -> tuple[list[int], list[Any]]:
    """The shape of nested lists, and their elements."""
    shape: list[int] = []
    level = [value]
    while level and type(level[0]) is list:
        if len(shape) == MOST_AXES:
            raise InvalidArgumentError(f"{label} is nested too deeply: the limit is {MOST_AXES} levels.")
        size = len(level[0])
        shape.append(size)
        if len(level) == 1:
            level = level[0]
        elif all(type(row) is list and len(row) == size for row in level):
            level = list(itertools.chain.from_iterable(level))
        else:
            raise InvalidArgumentError(f"{label} is not rectangular: its rows differ in length.")
    return shape, level


def decode_string(value: Any, label: str) -> bytes:
    try:
        if type(value) is str:
            return value.encode()
        if type(value) is bytes:
            return value
        if type(value) is dict and not is_named(value):
            # TF Serving's clients send either alphabet, and some wrap the lines.
            text = "".join(value["b64"].split())
            return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError as error:
        expected = "UTF-8" if type(value) is str else "base64"
        raise InvalidArgumentError(f"{label} holds a string that is not valid {expected}: {error}.") from None
    raise InvalidArgumentError(f'{label} takes strings or {{"b64": ...}} objects, but holds {brief(value)}.')


def decode_tensor(value: Any, dtype: DType, label: str) -> NDArray[Any]:
    shape, elements = flatten(value, label)
    if dtype is DType.string:
        return np.array([decode_string(element, label) for element in elements], object).reshape(shape)
    # `struct` refuses null, text and overflow, where NumPy would make numbers of them. It is faster too.
    code = _FLOAT_CODES.get(dtype)
    mode, code = ("=", code) if code else ("@", dtype.numpy.char)
    if dtype is DType.bool:
        elements = [_exact_number(element, mode + code, dtype, label) for element in elements]
    layout = f"{mode}{len(elements)}{code}"
    try:
        packed = struct.pack(layout, *elements)
    except (struct.error, OverflowError):
        packed = struct.pack(layout, *(_exact_number(element, mode + code, dtype, label) for element in elements))
    return np.ndarray(shape, code, packed)


def _exact_number(value: Any, layout: str, dtype: DType, label: str) -> Any:
    """JSON has one kind of number, so 2.0 is an integer, unless it is so large that parsing may have rounded it."""
    whole = type(value) is float and value.is_integer() and abs(value) < _EXACT_IN_FLOAT64
    number = int(value) if whole and dtype not in _FLOAT_CODES else value
    try:
        struct.pack(layout, number)
        if dtype is not DType.bool or number in (0, 1):
            return number
    except (struct.error, OverflowError):
        pass
    raise InvalidArgumentError(f"{label} is {dtype}, which cannot hold {brief(value)}.")


def encode_output(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """An array whose elements JSON can hold."""
    kind = array.dtype.kind
    if kind == "O":
        binary = name.endswith("_bytes")
        return np.array([encode_string(string, binary) for string in array.flat], object).reshape(array.shape)
    if kind == "c":
        raise UnimplementedError(f"The output {name!r} is {array.dtype}, and JSON has no complex numbers.")
    return array.astype(np.float32) if array.itemsize == 2 and kind not in "iu" else array


def to_lists(array: Any) -> Any:
    """The `default` of a JSON encoder. A float32 gets the fewest digits that identify it: 0.1, not 0.10000000149."""
    if array.dtype == np.float32:
        # Not with NumPy's cast from strings, which swallows a KeyboardInterrupt.
        digits = array.astype(str).ravel().tolist()
        array = np.fromiter(map(float, digits), np.float64, array.size).reshape(array.shape)
    return array.tolist()


def encode_string(string: bytes, binary: bool) -> str | dict[str, str]:
    if not binary:
        try:
            return string.decode()
        except UnicodeDecodeError:
            pass  # a JSON string cannot hold it
    return {"b64": base64.b64encode(string).decode()}
