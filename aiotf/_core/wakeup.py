"""Lets a task sleep until another thread has its answer. It works on asyncio and on trio."""

import asyncio
import contextvars
import math
import numbers
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import anyio

from aiotf._core.reaper import defer
from aiotf._platform import HAS_FINE_TIMERS, monotonic
from aiotf.errors import DeadlineExceededError, InvalidArgumentError

_LOOK_AGAIN_SECONDS = 0.001


class Sleeper(Protocol):
    """A sleeping task, with the interface of an asyncio future. Only `cancelled` is for other threads."""

    def done(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def set_result(self, result: None, /) -> None: ...


class Mailbox:
    """Wakes the sleepers of one loop, with one loop wake-up for all that are ready by then.

    While workers have a backlog, waking the loop for each answer would hand the GIL back and forth. So an asyncio
    loop then looks again by itself in a moment, and only the answer that ends the backlog wakes it sooner.
    """

    def __init__(self, loop: object, call_soon_threadsafe: Callable[[Callable[[], None]], object]) -> None:
        self.loop = loop
        self._call_later = getattr(loop, "call_later", None) if HAS_FINE_TIMERS else None
        self._more_follow = False
        self._looks_again_at = 0.0
        self._call_soon_threadsafe = call_soon_threadsafe
        self._ready: deque[Sleeper] = deque()
        self._scheduled = False

    def post(self, sleepers: Iterable[Sleeper], more_follow: bool = False) -> bool:
        """From any thread. False if the loop has closed."""
        # The loop takes back either promise to look before it looks at the queue, so no sleeper is missed.
        self._ready.extend(sleepers)
        self._more_follow = more_follow
        if not self._scheduled and not (more_follow and monotonic() < self._looks_again_at):
            self._scheduled = True
            try:
                self._call_soon_threadsafe(self._deliver)
            except RuntimeError:
                self._scheduled = False
                self._ready.clear()
                return False
            except BaseException:  # Ctrl-C, which must not leave the flag up with no delivery to lower it
                self._call_soon_threadsafe(self._deliver)
                raise
        return True

    def _deliver(self) -> None:
        self._scheduled = False
        ready = self._ready
        for _ in range(len(ready)):
            sleeper = ready.popleft()
            if not sleeper.done():
                sleeper.set_result(None)
        if self._more_follow and self._call_later is not None and not self._looks_again_at:
            self._more_follow = False
            self._call_later(_LOOK_AGAIN_SECONDS, self._look_again)
            self._looks_again_at = monotonic() + _LOOK_AGAIN_SECONDS

    def _look_again(self) -> None:
        try:
            self._looks_again_at = 0.0
            self._deliver()
        except BaseException:  # Ctrl-C. If the loop runs again, it must come back for the rest.
            self._call_soon_threadsafe(self._deliver)
            raise


class _SelectorMailbox(Mailbox):
    """For asyncio's own loop on Linux, where `call_soon_threadsafe` is a tenth of the cost of a small run.

    The loop's reader keeps it until the loop closes, and replies for as long as they may post to it.
    """

    loop: asyncio.AbstractEventLoop

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._descriptor = descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, descriptor).atexit = False
        super().__init__(loop, lambda deliver: os.eventfd_write(descriptor, 1))
        # In no caller's context, which the reader would keep alive.
        contextvars.Context().run(loop.add_reader, descriptor, self._read)

    def post(self, sleepers: Iterable[Sleeper], more_follow: bool = False) -> bool:
        return not self.loop.is_closed() and Mailbox.post(self, sleepers, more_follow)

    def _read(self) -> None:
        try:
            os.eventfd_read(self._descriptor)
            self._deliver()
        except BaseException:  # Ctrl-C. If the loop runs again, it must come back for the rest.
            os.eventfd_write(self._descriptor, 1)
            raise


_selector_mailboxes: "weakref.WeakValueDictionary[int, Mailbox]" = weakref.WeakValueDictionary()


def _asyncio_mailbox(loop: asyncio.AbstractEventLoop) -> Mailbox:
    if not (hasattr(os, "eventfd") and type(loop) is asyncio.SelectorEventLoop):
        return Mailbox(loop, loop.call_soon_threadsafe)
    # A mailbox holds its loop, so no other can have that id meanwhile.
    return _selector_mailboxes.get(id(loop)) or _selector_mailboxes.setdefault(id(loop), _SelectorMailbox(loop))


class Reply:
    """One answer, given by any thread to at most one task.

    The giver sets `done` and then reads `sleeper`; `wait` sets `sleeper` and then reads `done`.
    So at least one of them sees the other, and waking twice is harmless.
    """

    done = False
    value: Any = None
    error: BaseException | None = None
    deadline: float | None = None
    sleeper: Sleeper | None = None
    mailbox: Mailbox
    more_follow = False  # the thread that gave the answer has begun another job

    def start(self) -> None:
        """Set the work going, unless it is already. Raises if the work is refused."""

    def abandon(self) -> None:
        """Nobody will take the answer. From any thread."""

    def notify(self) -> None:
        """Wake the waiting task, once `done` is set."""
        sleeper = self.sleeper
        if sleeper is not None and not self.mailbox.post((sleeper,), self.more_follow):
            defer(self.abandon)  # its loop has closed

    def is_orphaned(self) -> bool:
        """Its task sleeps in a loop that was closed without cancelling it, which only asyncio allows."""
        return isinstance(self.sleeper, asyncio.Future) and self.sleeper.get_loop().is_closed()

    def set_timeout(self, timeout: float) -> None:
        if not isinstance(timeout, (float, int, numbers.Real)) or math.isnan(timeout):
            raise InvalidArgumentError(f"timeout must be a number of seconds or None, not {timeout!r}.")
        if timeout <= 0:
            raise deadline_error()
        if timeout != math.inf:
            self.deadline = monotonic() + float(timeout)


def deadline_error() -> DeadlineExceededError:
    return DeadlineExceededError("The call did not finish within its timeout, which includes time in the queue.")


class _ThreadState(threading.local):
    # Weak, so that a finished loop and its undelivered answers are not kept alive.
    mailbox: Callable[[], Mailbox | None] = staticmethod(lambda: None)


_thread = _ThreadState()
_modules = sys.modules
# anyio's cancel scopes exist only once this module is imported, and asking it costs a good part of a tiny run.
_ANYIO_ON_ASYNCIO = "anyio._backends._asyncio"
_CAN_SEE_CANCEL_REQUESTS = sys.version_info >= (3, 11)


async def raise_if_cancelled() -> None:
    """Let a cancellation that is already due take effect, and otherwise return without giving up the loop."""
    try:
        task: Any = asyncio.current_task()
    except RuntimeError:
        task = None
    if task is not None and _CAN_SEE_CANCEL_REQUESTS and task.cancelling():
        await asyncio.sleep(0)
    if task is None or _ANYIO_ON_ASYNCIO in _modules:
        await anyio.lowlevel.checkpoint_if_cancelled()


async def wait(reply: Reply, timeout: float | None = None) -> Any:
    """Start the reply's work and return its answer. Leaving in any other way abandons the work."""
    try:
        if timeout is not None:
            reply.set_timeout(timeout)
        try:
            loop = asyncio.get_running_loop()
            task: Any = asyncio.current_task(loop)
        except RuntimeError:
            task = None
        if task is None:
            await _wait_on_trio(reply)
        else:
            if (_CAN_SEE_CANCEL_REQUESTS and task.cancelling()) or _ANYIO_ON_ASYNCIO in _modules:
                await raise_if_cancelled()  # a caller that is already cancelled must not start work
            mailbox = _thread.mailbox()
            if mailbox is None or mailbox.loop is not loop:
                mailbox = _asyncio_mailbox(loop)
                _thread.mailbox = weakref.ref(mailbox)
            reply.mailbox = mailbox
            future: asyncio.Future[None] = asyncio.Future(loop=loop)
            reply.sleeper = future
            reply.start()
            if reply.done:
                mailbox.post((future,))
            if reply.deadline is None:
                await future
            else:
                timer = _set_timer(loop, reply.deadline, future)
                try:
                    await future
                finally:
                    timer.cancel()
        if not reply.done:
            raise deadline_error()
    except GeneratorExit:  # the garbage collector is closing the coroutine
        defer(reply.abandon)
        raise
    except BaseException:
        reply.abandon()
        raise
    if reply.error is None:
        return reply.value
    try:
        raise reply.error
    finally:
        reply.error = None  # its traceback holds the reply


def _wake(sleeper: Sleeper) -> None:
    if not sleeper.done():
        sleeper.set_result(None)


def _set_timer(loop: asyncio.AbstractEventLoop, deadline: float, sleeper: Sleeper) -> "asyncio.Handle | _LateTimer":
    if HAS_FINE_TIMERS:
        return loop.call_later(deadline - monotonic(), _wake, sleeper)
    return _LateTimer(loop, deadline, sleeper)


class _LateTimer:
    """Never wakes the sleeper before the deadline.

    A loop fires every timer that is due within one tick of its clock. With Windows's ticks of 15.6 ms, a timeout
    of 10 ms would otherwise end at once a call that needs 1 ms.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, deadline: float, sleeper: Sleeper) -> None:
        self._handle = loop.call_later(deadline - monotonic(), self._fire, loop, deadline, sleeper)

    def _fire(self, loop: asyncio.AbstractEventLoop, deadline: float, sleeper: Sleeper) -> None:
        if (left := deadline - monotonic()) > 0:
            self._handle = loop.call_later(left, self._fire, loop, deadline, sleeper)
        else:
            _wake(sleeper)

    def cancel(self) -> None:
        self._handle.cancel()


class _TrioSleeper:
    def __init__(self, lowlevel: Any) -> None:
        self._lowlevel = lowlevel
        self._task = lowlevel.current_task()
        self._done = self._cancelled = False

    def done(self) -> bool:
        return self._done

    def cancelled(self) -> bool:
        return self._cancelled

    def set_result(self, result: None, /) -> None:
        self._done = True
        self._lowlevel.reschedule(self._task)

    def abort(self, raise_cancel: object) -> Any:
        self._done = self._cancelled = True
        return self._lowlevel.Abort.SUCCEEDED


async def _wait_on_trio(reply: Reply) -> None:
    trio = _modules.get("trio")
    if trio is None:
        raise RuntimeError("aiotf must be awaited in an asyncio or trio task.")
    lowlevel = trio.lowlevel
    await lowlevel.checkpoint_if_cancelled()
    token = lowlevel.current_trio_token()
    mailbox = _thread.mailbox()
    if mailbox is None or mailbox.loop is not token:
        mailbox = Mailbox(token, token.run_sync_soon)
        _thread.mailbox = weakref.ref(mailbox)
    reply.mailbox = mailbox
    reply.sleeper = sleeper = _TrioSleeper(lowlevel)
    try:
        reply.start()
        if reply.done:
            mailbox.post((sleeper,))
        if reply.deadline is None:
            await lowlevel.wait_task_rescheduled(sleeper.abort)
        else:
            with trio.move_on_after(max(0.0, reply.deadline - monotonic())):
                await lowlevel.wait_task_rescheduled(sleeper.abort)
    finally:
        sleeper._done = True  # a task that is not asleep here must never be rescheduled


def notify_all(replies: Sequence[Reply]) -> None:
    """As `notify` on each, but all of one loop go in one post: a wake-up may hand the GIL over to that loop."""
    first = replies[0] if len(replies) > 1 else None
    if first is not None and first.sleeper is not None:
        mailbox = first.mailbox
        together = [reply.sleeper for reply in replies if reply.sleeper is not None and reply.mailbox is mailbox]
        if mailbox.post(together) and len(together) == len(replies):
            return
    for reply in replies:
        reply.notify()
