"""What a model has done so far."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aiotf._core.lock import LOCK
from aiotf.errors import DeadlineExceededError, OverloadedError

_RECENT = 1024


@dataclass(frozen=True)
class Timing:
    """Durations in seconds.

    count, total: how many there were in the model's life, and their sum.
    p50, p99: the median and the 99th percentile of the last 1,024.
    """

    count: int
    total: float
    p50: float
    p99: float


@dataclass(frozen=True)
class Stats:
    """What a model has done since it was loaded, across reloads. Get one from `Model.stats`.

    succeeded, failed, cancelled, timed_out, overloaded: the calls that have ended, each counted under one outcome.
    queued, running: the calls that now wait for a worker or a batch, and those that now run.
    wait_time: from each call to the start of its run.
    run_time: of each run. A batch is one run.
    batch_sizes: for each number of rows, how many batches had that many.
    sequences: those that are open now, on any version. Their steps count as calls.
    """

    succeeded: int
    failed: int
    cancelled: int
    timed_out: int
    overloaded: int
    queued: int
    running: int
    wait_time: Timing
    run_time: Timing
    batch_sizes: Mapping[int, int]
    sequences: int = 0


class _Durations:
    def __init__(self) -> None:
        self._count = 0
        self._total = 0.0
        self._recent: deque[float] = deque(maxlen=_RECENT)

    def add(self, seconds: float) -> None:
        self._count += 1
        self._total += seconds
        self._recent.append(seconds)

    def extend(self, durations: Sequence[float]) -> None:
        self._count += len(durations)
        self._total += sum(durations)
        self._recent.extend(durations)

    def timing(self) -> Timing:
        recent = sorted(self._recent) or [0.0]
        return Timing(self._count, self._total, recent[len(recent) // 2], recent[len(recent) * 99 // 100])


class Recorder:
    """Any thread may write to it. Without LOCK, a free-threaded Python would lose counts."""

    def __init__(self) -> None:
        self._succeeded = self._failed = self._cancelled = self._timed_out = self._overloaded = 0
        self._waits = _Durations()
        self._runs = _Durations()
        self._batch_sizes: Counter[int] = Counter()

    def count_success(self) -> None:
        with LOCK:
            self._succeeded += 1

    def count_failure(self, error: BaseException | None) -> None:
        with LOCK:
            if isinstance(error, DeadlineExceededError):
                self._timed_out += 1
            elif isinstance(error, OverloadedError):
                self._overloaded += 1
            elif isinstance(error, Exception):
                self._failed += 1
            else:
                self._cancelled += 1

    def count_waits(self, waits: Sequence[float]) -> None:
        with LOCK:
            self._waits.extend(waits)

    def count_run(self, seconds: float, batch_size: int) -> None:
        with LOCK:
            self._runs.add(seconds)
            if batch_size:
                self._batch_sizes[batch_size] += 1

    def count_lone_run(self, waited: float, seconds: float) -> None:
        with LOCK:
            self._waits.add(waited)
            self._runs.add(seconds)

    def stats(self, queued: int, running: int, sequences: int = 0) -> Stats:
        with LOCK:
            outcomes = self._succeeded, self._failed, self._cancelled, self._timed_out, self._overloaded
            sizes = dict(sorted(self._batch_sizes.items()))
            return Stats(*outcomes, queued, running, self._waits.timing(), self._runs.timing(), sizes, sequences)
