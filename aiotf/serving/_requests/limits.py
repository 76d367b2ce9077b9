"""Bounds the memory and the threads that requests take, each and all together."""

import functools
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar
from numpy.typing import NDArray

from aiotf.errors import InvalidArgumentError, OverloadedError
from aiotf.serving._catalog.config import require_limit
from aiotf.serving._requests.errors import HttpError

# The first 64 KiB of a request do not count, so that large ones cannot shut out small ones. An ASGI server buffers as
# much for every connection in any case. It is also the most that is converted on the loop rather than on a thread.
SMALL_BYTES = 64 * 1024
_HUGE_BYTES = 4 * 1024 * 1024
_LARGEST_BODIES_AT_ONCE = 4

_T = TypeVar("_T")
_lanes: RunVar[tuple[anyio.CapacityLimiter, anyio.CapacityLimiter]] = RunVar("aiotf.serving.lanes")


class Limits:
    """One app's limits, and what is left of its `max_buffered_bytes`. REST and gRPC share them."""

    def __init__(self, max_body_bytes: int | None, max_buffered_bytes: int | None, upload_timeout: float | None):
        self.max_body_bytes = each = require_limit("max_body_bytes", max_body_bytes)
        self.upload_timeout = require_limit("upload_timeout", upload_timeout)
        together = _LARGEST_BODIES_AT_ONCE * each if max_buffered_bytes is None else max_buffered_bytes
        self.free_bytes = require_limit("max_buffered_bytes", together)
        if together < each:
            raise InvalidArgumentError(f"max_buffered_bytes must be at least max_body_bytes, which is {each:,}.")
        self.lock = threading.Lock()


class Claim:
    """One request's share of `max_buffered_bytes`, from its first byte until its answer is ready. For any thread.

    Only bytes that have arrived are counted, so a client gains nothing by declaring a size and then stalling.
    """

    _counted = 0

    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    def check(self, size: float, what: str = "The body") -> None:
        """Refuse a request that could not grow to `size` now."""
        limits = self.limits
        if size > limits.max_body_bytes:
            raise HttpError(
                413, f"{what} is over the limit of {limits.max_body_bytes:,} bytes. Send fewer rows in a request."
            )
        if size - SMALL_BYTES - self._counted > max(0, limits.free_bytes):
            raise OverloadedError("The server holds as many bytes of requests as it may. Try again.")

    def grow_to(self, size: int, what: str = "The body") -> None:
        if size <= SMALL_BYTES and size <= self.limits.max_body_bytes:
            return
        with self.limits.lock:
            self.check(size, what)
            self._count(max(0, size - SMALL_BYTES - self._counted))

    async def encode(self, function: Callable[[Any], bytes], outputs: Mapping[str, NDArray[Any]]) -> bytes:
        """Call `function` on a run's outputs, which count while they wait for it.

        Nobody knew their size before the run, so they may overdraw the budget. They are refused only if other requests
        have spent all of it.
        """
        # For an array of strings, `nbytes` counts only the pointers.
        size = sum(a.nbytes + (sum(map(len, a.flat)) if a.dtype.hasobject else 0) for a in outputs.values())
        if size <= SMALL_BYTES:
            return function(outputs)
        with self.limits.lock:
            if self.limits.free_bytes + self._counted <= 0:
                raise OverloadedError("The model ran, but the server holds as many bytes as it may. Try again.")
            self._count(size - SMALL_BYTES)
        return await on_thread(size, function, outputs)

    def release(self) -> None:
        if self._counted:
            with self.limits.lock:
                self._count(-self._counted)

    def _count(self, more: int) -> None:
        self._counted += more
        self.limits.free_bytes -= more


async def on_thread(size: int, function: Callable[..., _T], *args: Any) -> _T:
    """Convert a message of about `size` bytes, while the loop gets turns.

    Conversions need the GIL, so more threads would only keep the loop waiting. There is one for huge messages, and one
    for the rest, which thus never queue behind those.
    """
    lanes = _lanes.get(None)
    if lanes is None:
        _lanes.set(lanes := (anyio.CapacityLimiter(1), anyio.CapacityLimiter(1)))
    work: list[Any] = [functools.partial(function, *args), Future()]
    try:
        # grpcio's `Task.cancel` ignores anyio's shield, and would give up the lane and the claim while the thread goes
        # on. A task group waits for its child even then.
        async with anyio.create_task_group() as group:
            group.start_soon(functools.partial(anyio.to_thread.run_sync, limiter=lanes[size > _HUGE_BYTES]), _do, work)
        result: _T = work[1].result()
        return result
    finally:
        work.clear()  # A cancelled child task stays in a reference cycle, which would keep the message alive.


def _do(work: list[Any]) -> None:
    try:
        work[1].set_result(work[0]())
    except Exception as error:
        work[1].set_exception(error)  # Raised here, it would reach the caller in an ExceptionGroup.
