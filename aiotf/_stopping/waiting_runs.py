"""Gives each blocking run a cancellation manager at an address that no cancelled run has left in a queue.

`_ops/waiters.py` says why. A run's manager is a local variable of TensorFlow's, so its address depends only on the
calling thread and on the depth of its stack. A worker would use the same one again and again. So while any address is
reserved, runs are made on threads of this module's, and each goes deeper after a run that has failed.
"""

import ctypes
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from aiotf._ops.waiters import Waiters

_T = TypeVar("_T")

# How much deeper each step goes. Python's own ways of making one call differ by fewer bytes of stack than this.
_STEP_BYTES = 272
# libffi may put the padding on the stack twice, so the deepest call takes 1.1 MB of a thread's stack.
_MOST_STEPS = 2048

_call_without_arguments = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyObject_CallNoArgs", ctypes.pythonapi)
)


class WaitingRuns:
    """The blocking runs of one local session."""

    def __init__(self) -> None:
        self._waiters = Waiters()
        self._lock = threading.Lock()
        self._idle: list[_Caller] = []
        self._used_up: list[_Caller] = []  # they stay, or a new thread would be given the same stack

    def call(self, run: Callable[[], _T]) -> _T:
        caller = self._take_caller() if self._waiters.reserves_addresses else None
        ticket, failed = self._waiters.enter(), True
        try:
            results = run() if caller is None else caller.call(run)
            failed = False
            return results
        finally:
            # Any failure cancels the run's waiters, not only a stop.
            self._waiters.leave(ticket, cancelled=failed)
            self._put_back(caller)

    def _take_caller(self) -> "_Caller":
        with self._lock:
            return self._idle.pop() if self._idle else _Caller()

    def _put_back(self, caller: "_Caller | None") -> None:
        with self._lock:
            if caller is not None:
                (self._idle if caller.steps <= _MOST_STEPS else self._used_up).append(caller)
            if self._waiters.reserves_addresses:
                return
            unneeded, self._idle, self._used_up = [*self._idle, *self._used_up], [], []
        for caller in unneeded:
            caller.end()


class _Caller:
    """A thread that makes one call at a time, `steps` deep in its stack."""

    def __init__(self) -> None:
        self.steps = 1
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="aiotf-waiter", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], _T]) -> _T:
        self._calls.put(function)
        value, error = self._outcomes.get()
        if error is None:
            return cast(_T, value)
        self.steps += 1
        try:
            raise error
        finally:
            del error  # its traceback holds this frame

    def end(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _work(self) -> None:
        while function := self._calls.get():
            try:
                self._outcomes.put((_call_deeper(function, self.steps * _STEP_BYTES), None))
            except BaseException as error:
                self._outcomes.put((None, error))
            del function


def _call_deeper(function: Callable[[], object], size: int) -> object:
    """A C function ignores an extra argument, and a large one that is passed by value takes room on the stack."""
    padding = type("Padding", (ctypes.Structure,), {"_fields_": [("bytes", ctypes.c_char * size)]})
    return _call_without_arguments(function, padding())
