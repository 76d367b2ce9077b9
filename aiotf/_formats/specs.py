"""What a conversion needs to know of a signature's input. `TensorSpec` has all of it, and lies in a higher layer."""

from typing import Protocol

from aiotf._values.dtypes import Array, DType, Shape


class Spec(Protocol):
    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def default(self) -> Array | None: ...
