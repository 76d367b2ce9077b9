"""Cancels the run of a client that has left. ASGI tells of that only a task that waits in `receive`."""

import asyncio
import sys
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio

from aiotf.serving._asgi import Disconnected, Receive

_T = TypeVar("_T")

_LISTEN_AFTER_SECONDS = 0.025


class _Cohort:
    """Requests on asyncio that share one timer. Those still waiting when it fires each get a task that listens.

    A task, or even a timer, for every request would cost a good part of a small run.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.waiting: dict[asyncio.Task[Any], Receive] = {}
        self.listeners: dict[asyncio.Task[Any], asyncio.Task[bool]] = {}
        self.is_open = True
        loop.call_later(_LISTEN_AFTER_SECONDS, self._listen)

    def _listen(self) -> None:
        self.is_open = False
        for task, receive in self.waiting.items():
            self.listeners[task] = self.loop.create_task(_cancel_on_disconnect(receive, task.cancel))


# Weak, so that a finished loop is not kept alive. Loops that take turns here only make smaller cohorts.
_latest: Callable[[], _Cohort | None] = lambda: None  # noqa: E731


async def while_connected(receive: Receive, work: Awaitable[_T]) -> _T:
    """Await `work`, but cancel it and raise `Disconnected` if the client leaves. The body must have been read."""
    global _latest
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    if task is None:
        return await _while_connected_on_trio(receive, work)
    cohort, loop = _latest(), task.get_loop()
    if cohort is None or cohort.loop is not loop or not cohort.is_open:
        cohort = _Cohort(loop)
        _latest = weakref.ref(cohort)
    cohort.waiting[task] = receive
    try:
        return await work
    except asyncio.CancelledError:
        listener = cohort.listeners.get(task)
        ours = listener is not None and listener.done() and not listener.cancelled() and listener.result()
        if not ours or (sys.version_info >= (3, 11) and task.uncancel()):
            raise
        raise Disconnected from None
    finally:
        del cohort.waiting[task]
        if task in cohort.listeners:
            cohort.listeners.pop(task).cancel()


async def _while_connected_on_trio(receive: Receive, work: Awaitable[_T]) -> _T:
    failure: Exception = Disconnected()
    async with anyio.create_task_group() as group:
        group.start_soon(_cancel_on_disconnect, receive, group.cancel_scope.cancel)
        try:
            return await work
        except Exception as error:
            failure = error  # the task group would wrap it
        finally:
            group.cancel_scope.cancel()
    raise failure


async def _cancel_on_disconnect(receive: Receive, cancel: Callable[[], object]) -> bool:
    if (await receive())["type"] != "http.disconnect":
        return False
    cancel()
    return True
