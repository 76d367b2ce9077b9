"""Decides which waiting calls run together, and when."""

import contextlib
import heapq
import itertools
from collections import OrderedDict
from time import perf_counter
from typing import Any

from aiotf._calls.batch import Batch
from aiotf._calls.batch_layout import Key, Layout
from aiotf._calls.batch_runner import BatchRunner
from aiotf._calls.batching import Batching
from aiotf._calls.byte_limit import LEAST_BYTES, ByteLimit
from aiotf._calls.call import Call, Endpoint
from aiotf._calls.independence import NotBatchable
from aiotf._core.job import WAITING
from aiotf._core.lock import LOCK
from aiotf._core.threads import Bell
from aiotf._core.wakeup import deadline_error
from aiotf._platform.cpus import usable_cpus
from aiotf.errors import Error

# A batch that is held open looks this often whether the session is closing or its callers have left.
_HOLD_POLL_SECONDS = 0.02
# To fill the oldest call's batch, later calls are looked at, up to this many times `max_size` of them.
LOOK_AHEAD_BATCHES = 32


class Group(OrderedDict[Any, None]):
    """The line of the calls that can be joined with each other."""

    def __init__(self, key: Key | None, most_rows: int) -> None:
        self.key = key
        self.most_rows = most_rows

    def oldest(self) -> float:
        created: float = next(iter(self)).created
        return created


class Batcher:
    """Calls arrive in one line, since the loop does not look at inputs. A worker sorts them into groups that can
    be joined, and runs the group of the oldest call, so none starves. All state is under LOCK.

    While a call waits, a batch is gathering, or the most are running and the first to end starts the next.
    """

    def __init__(
        self, endpoint: Endpoint, layout: Layout, settings: Batching, runner: BatchRunner | None = None
    ) -> None:
        self.runner = runner or BatchRunner(endpoint, layout, settings)
        self._endpoint = endpoint
        self._layout = layout
        self._pool = endpoint.plan.runtime.pool
        self._max_size = settings.max_size
        self._max_delay = settings.max_delay
        self._may_hold = bool(settings.max_delay)  # whether a batch that is not full may wait for company
        self._arrivals: OrderedDict[Any, None] = OrderedDict()
        self._groups: dict[Key | None, Group] = {}
        # A heap of the groups, by when their oldest calls were made. If such a call has left, its entry is too early.
        self._by_age: list[tuple[float, int, Group]] = []
        self._may_be_full: dict[Key | None, Group] = {}  # kept only if batches may be held
        self._gathering: Batch | None = None
        self._running: set[Batch] = set()
        # More batches than CPUs would only be smaller ones.
        self._most_running = min(self._pool.workers, max(2, usable_cpus()))
        self._arrived = Bell()
        self._given_up = False
        # Only on CPUs do large batches run slower. It is None until the first batch has listed the devices.
        self._limits_bytes: bool | None = False if settings.allowed_sizes else None
        self._byte_limit = ByteLimit(endpoint.label)

    def add(self, call: Call) -> None:
        """Under LOCK."""
        if self._given_up:
            self._pool.submit(call)
            return
        call.wait_in(self._arrivals)
        if self._gathering is None:
            self._start_batch()
        elif self._may_hold:
            self._arrived.ring()

    def _start_batch(self) -> None:
        if len(self._running) < self._most_running + len(self._pool.blocked):
            batch = Batch(self._endpoint, self._run_batch, self._after_batch)
            batch.force_start()
            # If Ctrl-C comes before this line, two batches gather at once, which does no harm.
            self._gathering = batch

    def _after_batch(self, batch: Batch) -> None:
        self._running.discard(batch)
        if self._gathering is batch:
            self._gathering = None
        if (
            self._gathering is None
            and (self._arrivals or (self._groups and self._oldest_group()))
            and batch.state is not WAITING
        ):
            self._start_batch()

    def _run_batch(self, batch: Batch) -> None:
        if self._limits_bytes is None:
            self._limits_bytes = False  # if the devices cannot be listed, the run is left to report why
            with contextlib.suppress(Error):
                devices = self._endpoint.plan.runtime.list_devices(batch)
                self._limits_bytes = all(device.type.endswith("CPU") for device in devices)
        key = self._gather(batch)
        if batch.calls:
            try:
                self._answer(batch, key)
            except NotBatchable:
                self._give_up(batch)

    def _answer(self, batch: Batch, key: Key | None) -> None:
        """Run the batch, and time it if its rows are so large that the limit on bytes matters."""
        calls, limit = batch.calls, self._byte_limit
        row_bytes = self._layout.row_bytes(key, calls[0].arrays) if key is not None and self._limits_bytes else 0
        if row_bytes * self._max_size <= LEAST_BYTES:
            self.runner.answer(batch, key, calls)
            return
        rows = sum(call.rows for call in calls)
        with_one_more = rows + calls[0].rows
        is_full = with_one_more <= self._max_size and with_one_more * row_bytes > limit.bytes
        start = limit.begin(others_wait=bool(self._arrivals or self._groups.get(key)))
        try:
            self.runner.answer(batch, key, calls)
        finally:
            has_failed = batch.stopped or any(call.error is not None for call in calls)
            limit.end(start, 0 if has_failed else rows * row_bytes, is_full)

    def _gather(self, batch: Batch) -> Key | None:
        """Give the batch its calls, and return their key."""
        calls, keys = self._classify_arrivals()
        with LOCK:
            if self._form_one_batch(calls, keys):
                self._take(batch, calls)
                return keys[0]
        rounds = 0  # of sorting, since the batch was last held
        while True:
            rounds += 1
            with LOCK:
                self._join_groups(calls, keys)
                group = self._oldest_group()
                if group is not None:  # the limit on bytes may have changed
                    group.most_rows = self._most_rows(group.key, next(iter(group)))
                calls, is_full = ([], False) if group is None else self._first_batch(group)
                sorts_more = bool(self._arrivals) and not is_full and rounds < LOOK_AHEAD_BATCHES
                delay = 0.0
                if self._may_hold and group is not None and not (is_full or sorts_more):
                    delay = self._time_to_hold(batch, group, calls)
                    if delay > 0 and (full := self._full_group()) is not None:
                        group, calls, delay = full, self._first_batch(full)[0], 0.0
                if not sorts_more and delay <= 0:
                    is_cut_short = group is not None and is_full and group.most_rows < self._max_size
                    self._take(batch, calls, is_cut_short and self._byte_limit.bytes == LEAST_BYTES)
                    break
            if not self._arrivals:
                self._arrived.wait(True, min(delay, _HOLD_POLL_SECONDS))
                rounds = 0
            calls, keys = self._classify_arrivals()
        return None if group is None else group.key

    def _first_batch(self, group: Group) -> tuple[list[Call], bool]:
        """The calls of the group that would run now, and whether there is no room for more."""
        calls: list[Call] = []
        room = group.most_rows
        for call in group:
            room -= call.rows
            if room < 0 and calls:
                break
            calls.append(call)
            if room <= 0:
                break
        return calls, room <= 0

    def _form_one_batch(self, calls: list[Call], keys: list[Key | None]) -> bool:
        """The usual case, in which there is nothing to sort or to wait for."""
        if self._groups or self._may_hold or not calls:
            return False
        if len(calls) == 1:
            return True
        alike = keys[0] is not None and keys.count(keys[0]) == len(keys)
        return alike and sum([call.rows for call in calls]) <= self._most_rows(keys[0], calls[0])

    def _most_rows(self, key: Key | None, call: Call) -> int:
        if key is None:
            return 0
        row_bytes = self._layout.row_bytes(key, call.arrays) if self._limits_bytes else 0
        return min(self._max_size, max(1, self._byte_limit.bytes // row_bytes)) if row_bytes else self._max_size

    def _classify_arrivals(self) -> tuple[list[Call], list[Key | None]]:
        """Convert a batch's worth, which takes time and so is not done under LOCK. A bad input fails here, alone."""
        with LOCK:
            arrivals = list(itertools.islice(self._arrivals, self._max_size))
        convert, classify = self._endpoint.convert, self._layout.classify
        calls, keys = [], []
        for call in arrivals:
            if not (args := call.args):  # its caller has left meanwhile
                continue
            try:
                call.arrays = arrays = convert(args[0])
                call.rows, key = classify(arrays)
            except BaseException as error:
                with LOCK:
                    call.abort(error)
            else:
                calls.append(call)
                keys.append(key)
        return calls, keys

    def _join_groups(self, calls: list[Call], keys: list[Key | None]) -> None:
        for call, key in zip(calls, keys, strict=True):
            if call in self._arrivals:
                group = self._groups.get(key)
                if group is None:
                    group = self._groups[key] = Group(key, self._most_rows(key, call))
                    heapq.heappush(self._by_age, (call.created, id(group), group))
                if self._may_hold:
                    self._may_be_full[key] = group
                call.wait_in(group)

    def _oldest_group(self) -> Group | None:
        by_age = self._by_age
        while by_age:
            created, _, group = by_age[0]
            if not group:
                heapq.heappop(by_age)
                del self._groups[group.key]
                self._may_be_full.pop(group.key, None)
            elif group.oldest() != created:
                heapq.heapreplace(by_age, (group.oldest(), id(group), group))
            else:
                return group
        return None

    def _full_group(self) -> Group | None:
        """A group that is found not to be full is not looked at again until another call joins it."""
        while self._may_be_full:
            key, group = self._may_be_full.popitem()
            if group and self._first_batch(group)[1]:
                self._may_be_full[key] = group
                return group
        return None

    def _time_to_hold(self, batch: Batch, oldest: Group, calls: list[Call]) -> float:
        """A batch waits for company only while nothing else needs its worker."""
        pool = self._pool
        if batch.owner.closing or pool.accepted.closing or (pool.free_workers() <= 0 and pool.has_waiting_jobs()):
            return 0.0
        return self._hold_until(oldest, calls) - perf_counter()

    def _hold_until(self, group: Group, calls: list[Call]) -> float:
        """By `perf_counter`, for the calls that would run now."""
        return group.oldest() + self._max_delay

    def _take(self, batch: Batch, calls: list[Call], could_not_grow: bool = False) -> None:
        wanted = []
        for call in calls:
            if call.state is WAITING:
                if call.is_wanted():
                    wanted.append(call)
                else:
                    call.abort(deadline_error())
        batch.take(wanted)
        self._gathering = None
        # Holding back the batch after a small, full one would make it no larger, so it gets a worker like any call.
        if not could_not_grow:
            self._running.add(batch)
        if self._arrivals or (self._groups and self._oldest_group()):
            self._start_batch()

    def _give_up(self, batch: Batch) -> None:
        """From now on each call is a job of its own, as if there were no batching."""
        with LOCK:
            self._given_up = True
            waiting = itertools.chain(batch.hand_back(), *self._groups.values(), self._arrivals)
            for call in sorted(waiting, key=lambda call: call.created):
                call.arrays = ()
                self._pool.submit(call)
