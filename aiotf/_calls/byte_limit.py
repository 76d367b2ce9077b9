"""How many bytes of input a batch may hold on CPUs.

Large batches of images outgrow the CPU's caches and run slower than their rows do singly, while a decoder reads its
weights once for all of a batch's rows and gains a lot. So the limit starts low, and is raised only as far as is
measured to pay.
"""

import logging
from time import perf_counter

from aiotf._core.lock import LOCK

_logger = logging.getLogger("aiotf")

LEAST_BYTES, _MOST_BYTES = 1 << 20, 64 << 20
_STEP = 4  # a trial multiplies or divides the limit by this
_LEAST_GAIN = 1.15  # in bytes a second, of the larger limit over the smaller
# A limit is judged by 8 batches, after 4 that may run beside earlier ones or be slowed by their new shapes.
_SETTLING_BATCHES, _MEASURED_BATCHES = 4, 8
_FEWEST_BATCHES_BETWEEN_TRIALS, _MOST_BATCHES_BETWEEN_TRIALS = 256, 16384


class ByteLimit:
    """Measures the present limit, then tries a neighbouring one, and keeps the better. All state is under LOCK."""

    def __init__(self, label: str) -> None:
        self.bytes = LEAST_BYTES
        self._label = label
        self._has_logged = False
        self._before: tuple[int, float] | None = None  # during a trial, the limit that it may replace, and its rate
        self._tries_less = False
        self._pause = _FEWEST_BATCHES_BETWEEN_TRIALS
        self._batches_to_skip = 0
        self._samples: list[tuple[int, float]] = []  # the bytes and seconds of each batch under the present limit
        # A clock that runs slower by the number of batches that are running. By it, each gets its share of the time.
        self._running, self._clock, self._ticked_at = 0, 0.0, 0.0
        self._changed_at = 0.0  # by that clock. A batch that began earlier was formed under another limit.

    def begin(self, others_wait: bool) -> float | None:
        """A batch starts that `LEAST_BYTES` would limit. Returns its start, or None if there is no demand for more."""
        with LOCK:
            is_in_demand = others_wait or self._running > 0
            self._tick(+1)
            return self._clock if is_in_demand else None

    def end(self, start: float | None, size: int, is_full: bool) -> None:
        """`size` is the batch's bytes, or 0 if it failed. `is_full` says that the limit let it have no more calls."""
        with LOCK:
            self._tick(-1)
            if start is None or not size:
                return
            logs, self._has_logged = is_full and not self._has_logged, self._has_logged or is_full
            limit = self.bytes
            if self._batches_to_skip:
                self._batches_to_skip -= 1
            elif start >= self._changed_at and (is_full or self.bytes > LEAST_BYTES):
                self._samples.append((size, self._clock - start))
                self._judge()
                if self.bytes != limit:
                    self._changed_at = self._clock
        if logs:
            _logger.info(
                "%s has batches held back by a limit of %d MB of input. That is raised, up to %d MB, if larger "
                "batches prove faster.",
                *(self._label, limit >> 20, _MOST_BYTES >> 20),
            )

    def _tick(self, change: int) -> None:
        now = perf_counter()
        if self._running:
            self._clock += (now - self._ticked_at) / self._running
        self._running, self._ticked_at = self._running + change, now

    def _judge(self) -> None:
        samples, before = self._samples, self._before
        if before is not None and self.bytes > before[0] and len(samples) == _SETTLING_BATCHES:
            # Larger batches may be much slower, so a trial ends early if not one of them has gained.
            if max(_rate([sample]) for sample in samples) < _LEAST_GAIN * before[1]:
                self._end_trial(before[0])
        elif len(samples) == _SETTLING_BATCHES + _MEASURED_BATCHES:
            rate = _rate(samples[_SETTLING_BATCHES:])
            if before is None:
                self._start_trial(rate, max(size for size, _ in samples))
            else:
                (less, slower), (more, faster) = sorted([before, (self.bytes, rate)])
                self._end_trial(more if faster >= _LEAST_GAIN * slower else less)

    def _start_trial(self, rate: float, largest_batch: int) -> None:
        """One call may be larger than the limit. Then only a multiple of that call would change anything."""
        self._before, self._samples = (self.bytes, rate), []
        if self.bytes > LEAST_BYTES and (self._tries_less or self.bytes == _MOST_BYTES):
            self.bytes = max(self.bytes // _STEP, LEAST_BYTES)
        else:
            self.bytes = min(_STEP * max(self.bytes, largest_batch), _MOST_BYTES)

    def _end_trial(self, winner: int) -> None:
        """A change is followed at once by a trial of the next. Otherwise the other direction is tried, later."""
        assert self._before is not None
        self._tries_less = winner < self._before[0] or (winner == self._before[0] < self.bytes)
        if winner == self._before[0] or winner in (LEAST_BYTES, _MOST_BYTES):
            self._batches_to_skip = self._pause
            self._pause = min(4 * self._pause, _MOST_BATCHES_BETWEEN_TRIALS)
        self.bytes, self._before, self._samples = winner, None, []


def _rate(samples: list[tuple[int, float]]) -> float:
    return sum(size for size, _ in samples) / max(sum(seconds for _, seconds in samples), 1e-9)
