"""The flag that a run's checks read, and how a run learns that it is to stop."""

import ctypes
from collections.abc import Callable
from typing import TypeAlias

from aiotf._values.dtypes import DType
from aiotf.errors import CancelledError, Error
from aiotf.native import with_gil

# As `Job.on_stop`. Once it has returned, the callback that it was given before is not called any more.
OnStop: TypeAlias = Callable[[Callable[[], object] | None], bool]

FLAG_TYPE = int(DType.int32)
# They differ in one bit, so a check that reads the flag while it is written still sees one or the other.
GO, STOP = -1, 2**31 - 1


class Flag:
    """The tensor that one run's checks read. TensorFlow reads a fed tensor in place, so they see a later write."""

    def __init__(self) -> None:
        self.tensor: int = with_gil.TF_AllocateTensor(FLAG_TYPE, None, 0, 4)
        self.cell = ctypes.c_int32.from_address(with_gil.TF_TensorData(self.tensor))

    def stop(self) -> None:
        self.cell.value = STOP


# Flags are never freed, since making one for each run slows a small model. There are as many as have run at once.
unused_flags: list[Flag] = []


def stopped() -> Error:
    return CancelledError("The run was stopped.")
