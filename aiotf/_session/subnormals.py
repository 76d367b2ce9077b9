"""Makes a thread round as TensorFlow's own threads do, which flush subnormal numbers to zero.

A run's ops execute on its worker or on those threads, as the tuner finds faster. Without this, a result would depend
on that choice: `log(softmax(x))` could be -95 in one call and -inf in the next.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from aiotf.native import load

# The constructor of tsl::port::ScopedFlushDenormal, and the destructor of its one member. The C API has neither.
_SYMBOLS = "_ZN3tsl4port19ScopedFlushDenormalC1Ev", "_ZN3tsl4port31ScopedRestoreFlushDenormalStateD1Ev"
SavedState = ctypes.c_char * 8  # that object, which is two booleans


@functools.cache
def flush_and_restore() -> list[Callable[[Any], object]]:
    """Two functions of a `SavedState`: one saves this thread's mode in it and flushes, and one restores the mode."""
    library, prototype = load(), ctypes.PYFUNCTYPE(None, ctypes.c_char_p)
    if not all(hasattr(library, symbol) for symbol in _SYMBOLS):
        return [id, id]
    return [prototype((symbol, library)) for symbol in _SYMBOLS]
