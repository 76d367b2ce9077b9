"""The TensorProtos of TF Serving's requests to arrays, and arrays to those of its responses.

Values come as raw `tensor_content`, or in the repeated field for their type. A constant of a graph is not read here but
by TensorFlow (`array_from_proto`), since it must be what the graph's kernel makes of it, however odd its encoding.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotf._formats.json_tensors import MOST_AXES
from aiotf._formats.serving_messages import DTYPE_NAMES, SCHEMA
from aiotf._util.schemas import message_classes
from aiotf._values.dtypes import DType
from aiotf.errors import InvalidArgumentError

# A type's field, and the type of that field's numbers. The remaining, small integers are in `int_val`.
_FIELDS: dict[DType, tuple[str, Any]] = {
    DType.float32: ("float_val", np.float32),
    DType.float64: ("double_val", np.float64),
    DType.complex64: ("scomplex_val", np.float32),
    DType.complex128: ("dcomplex_val", np.float64),
    DType.float16: ("half_val", np.int32),
    DType.bfloat16: ("half_val", np.int32),
    DType.int64: ("int64_val", np.int64),
    DType.uint32: ("uint32_val", np.uint32),
    DType.uint64: ("uint64_val", np.uint64),
    DType.bool: ("bool_val", np.bool_),
    DType.string: ("string_val", object),
}
_SMALL_INTEGERS = ("int_val", np.int32)
# On the wire, repeated floats are just their bytes. Writing them so saves making a Python number of each.
_FLOAT_FIELDS = ("float_val", "double_val", "scomplex_val", "dcomplex_val")
_RAW_SCHEMA = {"Raw": {name: (SCHEMA["TensorProto"][name][0], "bytes") for name in _FLOAT_FIELDS}}
_RawFloats = message_classes(_RAW_SCHEMA)("Raw")


def read_tensor(proto: Any, dtype: DType, label: str, reserve: Callable[[int], None]) -> NDArray[Any]:
    """A proto may list fewer values than its shape holds. `reserve` then gets the full size in bytes, and may raise."""
    if proto.dtype != dtype:
        sent = DTYPE_NAMES.get(proto.dtype, f"type {proto.dtype}")
        raise InvalidArgumentError(f"{label} must be {DTYPE_NAMES[dtype]}, not {sent}.")
    axes = proto.tensor_shape.dim
    shape = [axis.size for axis in axes[:MOST_AXES]]
    if len(axes) > MOST_AXES or proto.tensor_shape.unknown_rank or min(shape, default=0) < 0:
        raise InvalidArgumentError(f"{label} must have a known shape of at most {MOST_AXES} axes.")
    count = math.prod(shape)
    if content := proto.tensor_content:
        values = _read_content(content, count, dtype, label)
    else:
        values = _fill(_read_field(proto, dtype, label), count, label, reserve)
    try:
        return values.reshape(shape)
    except ValueError:  # no elements, but axes too long for NumPy
        raise InvalidArgumentError(f"{label} has the impossible shape {shape}.") from None


def write_tensor(proto: Any, array: NDArray[Any], dtype: DType, as_content: bool = False) -> None:
    """By default into the repeated field, where TF Serving's clients look. Strings always go there."""
    proto.dtype = dtype
    proto.tensor_shape.SetInParent()
    for size in array.shape:
        proto.tensor_shape.dim.add(size=size)
    field, _ = _FIELDS.get(dtype, _SMALL_INTEGERS)
    if as_content and dtype is not DType.string:
        proto.tensor_content = array.tobytes()
    elif field in _FLOAT_FIELDS:
        proto.MergeFromString(_RawFloats(**{field: array.tobytes()}).SerializeToString())
    else:
        values = array.ravel()
        getattr(proto, field).extend((values.view(np.uint16) if field == "half_val" else values).tolist())


def _read_content(content: bytes, count: int, dtype: DType, label: str) -> NDArray[Any]:
    if dtype is DType.string:
        return _read_packed_strings(content, count, label)
    if len(content) != (needed := count * dtype.numpy.itemsize):
        raise InvalidArgumentError(f"{label} has {len(content):,} bytes of tensor_content, but needs {needed:,}.")
    # TensorFlow's kernels assume that a bool's byte is 0 or 1.
    return np.frombuffer(content, np.uint8) != 0 if dtype is DType.bool else np.frombuffer(content, dtype.numpy)


def _read_packed_strings(content: bytes, count: int, label: str) -> NDArray[Any]:
    """All the lengths come first, as varints, and then all the strings."""
    lengths: list[int] = []
    start = length = shift = 0
    while len(lengths) < count and start < len(content) and shift < 64:
        byte = content[start]
        start, length, shift = start + 1, length | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            lengths.append(length)
            length = shift = 0
    if len(lengths) != count or start + sum(lengths) != len(content):
        raise InvalidArgumentError(f"{label} has a tensor_content that does not hold {count:,} strings.")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=start))
    return np.array([content[begin:end] for begin, end in bounds], object)


def _read_field(proto: Any, dtype: DType, label: str) -> NDArray[Any]:
    field, carrier = _FIELDS.get(dtype, _SMALL_INTEGERS)
    repeated = getattr(proto, field)
    values: NDArray[Any] = np.array(list(repeated), object) if carrier is object else np.asarray(repeated, carrier)
    if not len(values):
        # TensorFlow would take this for zeros, and the client would never learn of its mistake.
        for other, _ in proto.ListFields():
            if other.name.endswith("_val"):
                raise InvalidArgumentError(f"{label} is {dtype}, so its values belong in {field}, not {other.name}.")
    if dtype.numpy.kind == "c":
        if len(values) % 2:
            raise InvalidArgumentError(f"{label} has half a complex number at the end of {field}.")
        return values.view(dtype.numpy)
    if carrier is np.int32 and dtype is not DType.int32:
        narrow = values.astype(np.uint16 if field == "half_val" else dtype.numpy)
        if (narrow != values).any():
            raise InvalidArgumentError(f"{label} is {dtype}, which cannot hold {values[narrow != values][0]}.")
        return narrow.view(dtype.numpy)
    return values


def _fill(values: NDArray[Any], count: int, label: str, reserve: Callable[[int], None]) -> NDArray[Any]:
    """The format lets a sender leave out values at the end: they repeat the last one, or are zeros if there is none."""
    if len(values) == count:
        return values
    if len(values) > count:
        raise InvalidArgumentError(f"{label} has {len(values):,} values, but its shape holds {count:,}.")
    is_text = values.dtype == object
    last = values[-1] if len(values) else b"" if is_text else 0
    reserve(count * (values.itemsize + (len(last) if isinstance(last, bytes) else 0)))
    filled = np.empty(count, values.dtype)
    filled.fill(last)
    filled[: len(values)] = values
    return filled
