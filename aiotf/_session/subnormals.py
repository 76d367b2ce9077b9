"""Makes a thread round as TensorFlow's own threads do, which flush subnormal numbers to zero.

A run's ops execute on its worker or on those threads, as the tuner finds faster. Without this, a result would depend
on that choice: `log(softmax(x))` could be -95 in one call and -inf in the next.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from aiotf._platform import FLUSH_SYMBOLS
from aiotf.native import load

SavedState = ctypes.c_char * 8  # a tsl::port::ScopedFlushDenormal, which is two booleans


@functools.cache
def flush_and_restore() -> list[Callable[[Any], object]]:
    """Two functions of a `SavedState`: one saves this thread's mode in it and flushes, and one restores the mode."""
    library, prototype = load(), ctypes.PYFUNCTYPE(None, ctypes.c_char_p)
    if not all(hasattr(library, symbol) for symbol in FLUSH_SYMBOLS):
        return [id, id]
    return [prototype((symbol, library)) for symbol in FLUSH_SYMBOLS]
