"""Ctrl-C and the other `ENDING_SIGNALS` end a command with a KeyboardInterrupt that holds the signal's number."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import TypeVar

from aiotf._platform import ENDING_SIGNALS

_T = TypeVar("_T")


def raise_on_signals() -> None:
    """Unlike asyncio's handler, this one also ends a blocking call."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise KeyboardInterrupt(number)

    _handle_signals(interrupt)


def run_cancelling_on_signals(main: Callable[[], Awaitable[_T]]) -> _T:
    """Like `asyncio.run`, for a `main` that never blocks for long.

    An exception from a signal handler can land anywhere: halfway through a write, or in C code or a finalizer that
    swallows it. A cancellation is not lost, and lands only at an `await`.
    """
    received: list[int] = []

    async def guarded() -> _T:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None

        def cancel(number: int, frame: FrameType | None) -> None:
            received.append(number)
            if not loop.is_closed():
                loop.call_soon_threadsafe(task.cancel)

        _handle_signals(cancel)
        return await main()

    try:
        return asyncio.run(guarded())
    finally:
        raise_on_signals()
        if received:
            raise KeyboardInterrupt(received[0]) from None


def _handle_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in ENDING_SIGNALS:
        signal.signal(number, handler)
