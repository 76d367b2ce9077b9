"""The rule of closing: refuse new jobs, and free when the last accepted one is done."""

import sys
import threading
import warnings
from collections.abc import Callable
from types import TracebackType
from typing import TypeVar

from aiotf._core.fork import refuse_in_unsafe_child
from aiotf._core.job import NO_OWNER, Job, JobSet
from aiotf._core.lock import LOCK, completed_under_lock
from aiotf._core.reaper import defer, wait_for_deferred
from aiotf._core.threads import Chore, background, chore
from aiotf._core.wakeup import Reply, wait

_Self = TypeVar("_Self", bound="Closeable")


class Lifetime(JobSet):
    """Calls `free` once, off the loop, when the resource is closing, no job needs it, and its children are freed.

    `interrupt` is called off the loop too, if running jobs are aborted, and always ends before `free` starts.
    """

    def __init__(self, label: str, free: Callable[[], object], interrupt: Callable[[], object] | None = None) -> None:
        refuse_in_unsafe_child()
        super().__init__(label)
        self.aborted = False
        self.freed = threading.Event()
        self.children: list[Lifetime] = []
        self._free: Callable[[], object] | None = free
        self._interrupt = interrupt
        self._freeing: Job | None = None
        self._closers: list[Reply] = []
        self._closes_with_last_child = False

    def adopt(self, child: "Lifetime") -> None:
        """Under LOCK. The child may close sooner, but is closed, aborted and freed with this one at the latest."""
        child.parent = self
        self.children.append(child)

    def close_after_children(self) -> None:
        """Under LOCK. Unlike `close`, this leaves the children open, and goes on taking jobs while there is one."""
        self._closes_with_last_child = True
        if not self.children:
            self.close()

    @completed_under_lock
    def close(self) -> None:
        self.closing = True
        for job in [job for job in self.jobs if job.is_orphaned()]:
            Job.abandon(job)  # also one that would outlive a cancelled wait, as a call of `map` does
        for child in self.children:
            child.close()
        self.free_if_drained()

    @completed_under_lock
    def abort(self) -> None:
        """Close, drop the waiting jobs and stop the running ones."""
        first_time = not self.aborted
        self.aborted = self.closing = True
        for child in self.children:
            child.abort()
        for job in list(self.jobs):
            job.abort(self.refusal())
        if first_time and self.jobs and self._interrupt is not None:
            chore(self._interrupt, owner=self)
        self.close()

    async def aclose(self) -> None:
        """Close and wait until the resource is freed. If the wait is cancelled, abort."""
        try:
            self.close()
            await self.wait_freed()
        except GeneratorExit:  # the garbage collector is closing the coroutine
            defer(self.abort)
            raise
        except BaseException:
            self.abort()
            raise

    async def wait_freed(self, timeout: float | None = None) -> None:
        closer = Reply()
        with LOCK:
            closer.done = self.freed.is_set()
            if not closer.done:
                self._closers.append(closer)
        await wait(closer, timeout)

    def free_if_drained(self) -> None:
        if self.closing and not self.jobs and not self.children and self._free is not None:
            self._freeing = self._freeing or _Freeing(self._free, self._mark_freed)
            self._freeing.force_start()
            self._free = self._interrupt = None

    def disown(self) -> None:
        super().disown()
        self.children.clear()
        self._free = self._interrupt = None
        self.freed = threading.Event()
        self.freed.set()

    def _mark_freed(self) -> list[Reply]:
        """Under LOCK. Returns those who wait for that."""
        self.freed.set()
        closers, self._closers, self._freeing = self._closers, [], None
        parent, self.parent = self.parent, None
        if isinstance(parent, Lifetime):
            parent.children.remove(self)
            if parent._closes_with_last_child:
                parent.close_after_children()
            parent.free_if_drained()
        return closers


class _Freeing(Chore):
    """The lifetime counts as freed in the same step in which this job is done, so a closer finds no job left."""

    def __init__(self, free: Callable[[], object], mark_freed: Callable[[], list[Reply]]) -> None:
        super().__init__(NO_OWNER, free)
        self._mark_freed = mark_freed

    def execute(self) -> None:
        super().execute()
        wait_for_deferred()  # the free may have let go of a graph, whose finalizer only defers

    def finish(self) -> None:
        self._closers = self._mark_freed()
        super().finish()

    def notify(self) -> None:
        for closer in self._closers:
            closer.error, closer.done = self.error, True
            closer.notify()


class Closeable:
    """The public face of a lifetime. Nothing that the lifetime holds may refer to it, or it is never collected."""

    _lifetime: Lifetime
    # Set on a view of what another object owns. The view keeps that object alive, and dropping it closes nothing.
    _owner: object = None

    async def aclose(self) -> None:
        """Refuse new work, let accepted work finish, then free. If cancelled, abort that work instead."""
        await self._lifetime.aclose()

    async def __aenter__(self: _Self) -> _Self:
        self._lifetime.require_open()
        return self

    async def _open_or_close(self, open_native: Callable[[], object]) -> None:
        """For an `__aenter__`, after whose failure no `__aexit__` follows."""
        try:
            # Not on the executor: entering a block should not wait for others' work.
            await wait(Job(background, self._lifetime, lambda job: open_native()))
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None or issubclass(kind, Exception):
            await self.aclose()
        elif kind is GeneratorExit:
            defer(self._lifetime.abort)
        else:
            # asyncio cancels once, so a graceful close here could wait for ever on another task's run.
            self._lifetime.abort()

    def __del__(self) -> None:
        lifetime = getattr(self, "_lifetime", None)
        if lifetime is None or lifetime.closing or self._owner is not None or sys.is_finalizing():
            return
        defer(lifetime.abort)
        message = f"The {lifetime.label} was never closed. Use `async with` or `await aclose()`."
        warnings.warn(message, ResourceWarning, stacklevel=2)
