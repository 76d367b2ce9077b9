"""TensorFlow's element types, and their NumPy counterparts."""

import enum
import reprlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from aiotf._util.messages import suggestion
from aiotf.errors import InvalidArgumentError, UnimplementedError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Shape: TypeAlias = tuple[int | None, ...] | None


class DType(enum.IntEnum):
    """An element type, with TensorFlow's number. `DType("float32")` and `DType(np.float32)` work too."""

    float32 = 1
    float64 = 2
    int32 = 3
    uint8 = 4
    int16 = 5
    int8 = 6
    string = 7
    complex64 = 8
    int64 = 9
    bool = 10
    qint8 = 11
    quint8 = 12
    qint32 = 13
    bfloat16 = 14
    qint16 = 15
    quint16 = 16
    uint16 = 17
    complex128 = 18
    float16 = 19
    resource = 20
    variant = 21
    uint32 = 22
    uint64 = 23

    @property
    def numpy(self) -> "np.dtype[Any]":
        """The dtype of this type's arrays: plain integers for the quantized types, objects for strings."""
        return numpy_dtype(self)

    @classmethod
    def _missing_(cls, value: object) -> "DType":
        return _look_up(value)

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)

    def __repr__(self) -> str:
        return f"DType.{self.name}"


DTypeSpec: TypeAlias = "DType | int | DTypeLike"

OPAQUE = frozenset({DType.resource, DType.variant})
REFERENCE_OFFSET = 100
_ALIASES = {"float": DType.float32, "double": DType.float64, "half": DType.float16, "int": DType.int32}
_PYTHON_TYPES = {float: DType.float32, int: DType.int32}
_BY_NUMBER = {int(dtype): dtype for dtype in DType}

# bfloat16 joins on first use: some versions of ml_dtypes take over a second to import.
NUMPY_DTYPES: "dict[int, np.dtype[Any]]" = {
    dtype: np.dtype("object" if dtype is DType.string else dtype.name.removeprefix("q"))
    for dtype in DType
    if dtype not in OPAQUE and dtype is not DType.bfloat16
}


def numpy_dtype(dtype: DType) -> "np.dtype[Any]":
    if dtype not in NUMPY_DTYPES:
        if dtype in OPAQUE:
            raise UnimplementedError(f"A {dtype} tensor is opaque: it has no NumPy form.")
        import ml_dtypes

        NUMPY_DTYPES[dtype] = np.dtype(ml_dtypes.bfloat16)
    return NUMPY_DTYPES[dtype]


def from_native(number: int, label: str) -> DType:
    """The type that TensorFlow reports. A reference, as to a TF1 variable, counts as its element type."""
    dtype = _BY_NUMBER.get(number % REFERENCE_OFFSET)
    if dtype is None:
        raise UnimplementedError(
            f"{label} has TensorFlow's dtype number {number}. aiotf supports 1 to 23, which leaves out the "
            "8-bit floats and sub-byte integers: cast it in the graph."
        )
    return dtype


def as_dtype(value: Any) -> DType:
    """From a DType, its number or name, or a NumPy, Python or TensorFlow type."""
    return DType(value)


def _look_up(value: Any) -> DType:
    if isinstance(value, str):
        found = DType.__members__.get(value) or _ALIASES.get(value)
        if found is not None:
            return found
    elif isinstance(value, type) and value in _PYTHON_TYPES:
        return _PYTHON_TYPES[value]
    elif hasattr(value, "as_datatype_enum"):  # tf.DType
        return from_native(value.as_datatype_enum, repr(value))
    if isinstance(value, (str, type, np.dtype)):
        try:
            dtype = np.dtype(value)
        except (TypeError, ValueError):
            pass
        else:
            if dtype.kind in "OSUT":
                return DType.string
            # TensorFlow's Python spells a quantized type as a record with one field of that name.
            name = dtype.names[0] if dtype.names and len(dtype.names) == 1 else dtype.name
            if name in DType.__members__:
                return DType[name]
    hint = suggestion(value, DType.__members__) if isinstance(value, str) else ""
    raise InvalidArgumentError(f"{reprlib.repr(value)} is not a dtype that aiotf supports.{hint}")
