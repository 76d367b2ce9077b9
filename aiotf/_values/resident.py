"""Arrays whose memory is a TF_Tensor's, so that one run's result can feed the next without a copy.

They are for aiotf's own use: nothing writes to one once it has been fed, and no caller ever gets one. TensorFlow does
not write to one either, since a kernel reuses an input's buffer only if nobody else holds it. The tensor is deleted
when the last view of the array is gone.
"""

import numpy as np

from aiotf._values.dtypes import NUMPY_DTYPES, Array, DType
from aiotf._values.tensors import new_tensor
from aiotf.native import Handle, with_gil, without_gil

# A smaller tensor is copied. That takes less time than waking the thread that would delete it.
FEWEST_BYTES = 1 << 15

_TYPE_NUMBERS = {dtype: DType(number) for number, dtype in NUMPY_DTYPES.items() if number != DType.string}


class _Memory:
    """Owns a tensor. NumPy keeps it as the `base` of the array of the tensor's bytes."""

    def __init__(self, tensor: int) -> None:
        self.handle = Handle("tensor", tensor, without_gil.TF_DeleteTensor, "the state of a sequence")
        self.dtype = with_gil.TF_TensorType(tensor)
        self.shape = tuple(with_gil.TF_Dim(tensor, axis) for axis in range(with_gil.TF_NumDims(tensor)))
        size, address = with_gil.TF_TensorByteSize(tensor), with_gil.TF_TensorData(tensor)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}


def may_reside(tensor: int) -> bool:
    """Whether a fetched tensor is large enough, and holds numbers. Without memory, TensorFlow gives it no data."""
    is_large = with_gil.TF_TensorByteSize(tensor) >= FEWEST_BYTES
    return (
        is_large and with_gil.TF_TensorType(tensor) in _TYPE_NUMBERS.values() and bool(with_gil.TF_TensorData(tensor))
    )


def resident_array(tensor: int) -> Array:
    """An array over a tensor that `may_reside`. It takes over the duty to delete the tensor."""
    memory = _Memory(tensor)
    return np.ndarray(memory.shape, NUMPY_DTYPES[memory.dtype], np.asarray(memory))


def resident_copy(array: Array) -> Array:
    """A copy that is resident, unless it is small or holds strings."""
    dtype = _TYPE_NUMBERS.get(array.dtype)
    if dtype is None or array.nbytes < FEWEST_BYTES:
        return array.copy()
    return resident_array(new_tensor(array, dtype, "The state of a sequence"))


def tensor_behind(array: Array, dtype: DType) -> int:
    """The tensor of that dtype which the array is the whole of, or 0. It lives as long as the array."""
    memory = getattr(array.base, "base", None)
    if type(memory) is _Memory and (memory.dtype, memory.shape) == (dtype, array.shape):
        return memory.handle.pointer
    return 0
