"""An inter-op pool in which a lone run's loops go side by side, as the two directions of a recurrent layer can.

A loop may keep its thread for good. So one run at a time has the pool, and any other runs on its own worker.
"""

import threading
from collections.abc import Callable, Sequence
from time import perf_counter

from aiotf._session.step import ON_THIS_THREAD
from aiotf._session.tuner import Tuner, size_class
from aiotf._values import protos
from aiotf._values.dtypes import Array
from aiotf.native import BorrowedBuffer

_taken = threading.Lock()


class LoopPoolUser:
    """For one plan. `index` is the pool's among those of the plan's session."""

    def __init__(self, index: int) -> None:
        self._in_pool = BorrowedBuffer(protos.RunOptions(inter_op_thread_pool=index).SerializeToString())
        self._tuners: dict[int, Tuner] = {}

    def run(self, arrays: Sequence[Array], run: Callable[[BorrowedBuffer], list[Array]]) -> list[Array]:
        """Call `run` with the options for the pool if that is free and has been faster, and else for this thread."""
        if not _taken.acquire(blocking=False):
            return run(ON_THIS_THREAD)
        try:
            tuner = self._tuners.setdefault(size_class(arrays), Tuner())
            if tuner.runs_until_trial > 0:
                tuner.runs_until_trial -= 1
                return run(ON_THIS_THREAD if tuner.inline else self._in_pool)
            inline, start = tuner.next_trial_is_inline(), perf_counter()
            results = run(ON_THIS_THREAD if inline else self._in_pool)
            tuner.record(inline, perf_counter() - start)
            return results
        finally:
            _taken.release()
