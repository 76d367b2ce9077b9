"""Keeps TensorFlow's own timeout for a run with a flag. TensorFlow does not watch it on the calling thread."""

import threading
from collections.abc import Callable

from aiotf._stopping.flag import OnStop
from aiotf._values.dtypes import Array
from aiotf.errors import DeadlineExceededError, Error


def run_within(milliseconds: int, run: Callable[[OnStop], list[Array]], on_stop: OnStop) -> list[Array]:
    lock = threading.Lock()
    set_flag: Callable[[], object] | None = None
    expired = False

    def on_stop_or_expiry(callback: Callable[[], object] | None) -> bool:
        nonlocal set_flag
        with lock:
            set_flag = callback
        return on_stop(callback) and not expired

    def expire() -> None:
        nonlocal expired
        with lock:
            expired = True
            if set_flag is not None:
                set_flag()

    timer = threading.Timer(min(milliseconds / 1000, threading.TIMEOUT_MAX), expire)
    timer.start()
    try:
        return run(on_stop_or_expiry)
    except Error:
        if expired:
            raise DeadlineExceededError(f"The run took more than its {milliseconds} ms.") from None
        raise
    finally:
        timer.cancel()
        timer.join()
