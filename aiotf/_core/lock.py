"""The lock of jobs and lifetimes, and what keeps their state whole when Ctrl-C lands in the middle of a change."""

import _thread
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Final, TypeVar

_Self = TypeVar("_Self")

if sys.version_info >= (3, 14):

    class _RLock(_thread.RLock):  # type: ignore[misc]
        """Python 3.14 runs signal handlers between an `__enter__` in C and its block, where nothing would release."""

        def __enter__(self) -> None:  # type: ignore[override]
            depth = self._recursion_count()  # type: ignore[attr-defined]
            try:
                self.acquire()
            except BaseException:
                if self._recursion_count() > depth:  # type: ignore[attr-defined]
                    self.release()
                raise

else:
    _RLock = threading.RLock

# Under the GIL more locks would add no parallelism, only an order to get wrong. Nothing slow runs under it.
LOCK: Final = _RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


def completed_under_lock(method: Callable[[_Self], None]) -> Callable[[_Self], None]:
    """Run the method under LOCK, and once more if an exception interrupts it.

    A signal's handler can raise at any call that the main thread makes. So each change that a caller's thread
    makes is a series of steps that do no harm when repeated, and no state is a counter. The second run finishes
    what the first began, before any other thread can look.
    """

    @functools.wraps(method)
    def complete(self: _Self) -> None:
        with LOCK:
            try:
                method(self)
            except BaseException:
                method(self)
                raise

    return complete
