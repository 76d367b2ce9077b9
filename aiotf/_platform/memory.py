"""When freed memory goes back to the system."""

import ctypes

from aiotf._platform import glibc


def release_free_memory() -> None:
    """glibc keeps what is freed in the middle of its heaps until it is asked. Other allocators have no such call."""
    if libc := glibc():
        libc.malloc_trim(ctypes.c_size_t(0))


def keep_memory_for_reuse() -> None:
    """Spare large requests their page faults: glibc would give their memory back each time, and then ask for it again.

    It keeps twice the largest block that it has freed, if that was under 32 MB and nobody has set its thresholds.
    """
    bytes(31 << 20)
