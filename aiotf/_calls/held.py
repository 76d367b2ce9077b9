"""The line in which a test keeps a model's calls from running. `aiotf.testing.hold` is its public face."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from aiotf._core.job import Job
from aiotf._core.lock import LOCK
from aiotf._core.wakeup import Reply, wait


class HeldCalls(OrderedDict[Any, None]):
    """The calls in it are accepted: they count against `max_queue`, time out and are cancelled like any that wait."""

    def __init__(self) -> None:
        super().__init__()
        self.arrived: set[Job] = set()  # those that have left too
        self._watchers: dict[Reply, Callable[[], bool]] = {}

    def add(self, call: Job) -> None:
        """Under LOCK."""
        call.wait_in(self)
        self.arrived.add(call)
        self._tell_watchers()

    def pop(self, *args: Any) -> Any:
        """Under LOCK. This is how a job leaves a line without running."""
        super().pop(*args)
        self._tell_watchers()

    async def wait_until(self, condition: Callable[[], bool], timeout: float | None) -> None:
        """`condition` is asked under LOCK, whenever a call comes or leaves."""
        watcher = Reply()
        with LOCK:
            self._watchers[watcher] = condition
            self._tell_watchers()
        await wait(watcher, timeout)

    def _tell_watchers(self) -> None:
        for watcher, condition in list(self._watchers.items()):
            if condition():
                watcher.done = True
                watcher.notify()
                del self._watchers[watcher]
