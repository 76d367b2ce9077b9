"""Makes a thread round as TensorFlow's own threads do, which flush subnormal numbers to zero.

A run's ops execute on its worker or on those threads, as the tuner finds faster. Without this, a result would depend
on that choice: `log(softmax(x))` could be -95 in one call and -inf in the next.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

SavedState = ctypes.c_uint * 2  # room for a tsl::port::ScopedFlushDenormal, or for Windows's control word
_Switch = Callable[[Any], object]

# The constructor of tsl::port::ScopedFlushDenormal, and the destructor of its one member. The C API has neither.
_SYMBOLS = ("_ZN3tsl4port19ScopedFlushDenormalC1Ev", "_ZN3tsl4port31ScopedRestoreFlushDenormalStateD1Ev")
# From Windows's <float.h>: the bits of the control word that concern subnormals, and their value for flushing.
_MCW_DN, _DN_FLUSH = 0x0300_0000, 0x0100_0000


@functools.cache
def flush_and_restore(library: ctypes.CDLL) -> list[_Switch]:
    """Two functions of a `SavedState`: one saves this thread's mode in it and flushes, and one restores the mode."""
    if sys.platform == "win32":  # Its wheels do not export TensorFlow's own functions.
        control = ctypes.PyDLL("ucrtbase")._control87

        def flush(saved: Any) -> None:
            saved[0] = control(0, 0)
            control(_DN_FLUSH, _MCW_DN)

        return [flush, lambda saved: control(saved[0], _MCW_DN)]
    if not all(hasattr(library, symbol) for symbol in _SYMBOLS):
        return [id, id]
    return [ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((symbol, library)) for symbol in _SYMBOLS]
