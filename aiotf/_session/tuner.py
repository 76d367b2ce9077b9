"""Chooses where a run's ops execute: on the worker itself, or on TensorFlow's inter-op pool.

The worker saves two thread hand-overs, which is most of a small run. The pool runs branches side by side.
"""

import math
from collections.abc import Sequence

from aiotf._values.dtypes import Array

_TRIAL_RUNS = 12
_FEWEST_RUNS_BETWEEN_TRIALS, _MOST_RUNS_BETWEEN_TRIALS = 50, 3200
# Each best time is multiplied by this and kept for the next trial, so that one noisy trial cannot undo the choice.
_AGEING = 1.25
# On a tie the worker wins, since it uses less CPU.
_POOL_MUST_BEAT = 0.95


def size_class(arrays: Sequence[Array]) -> int:
    """Which of the two is faster depends on the size of the first feed, so a plan has a tuner for each power of 4."""
    return arrays[0].size.bit_length() >> 1 if arrays else 0


class Tuner:
    """Alternates the two for a few runs now and then, and keeps the one whose best run was faster.

    Best, because noise only adds time: a first run compiles, and any run may wait for the GIL or a CPU.
    Workers share a tuner without a lock, as a lost update costs one sample.
    """

    __slots__ = ("_best", "_pause", "_runs", "inline", "runs_until_trial")

    def __init__(self) -> None:
        self.inline = True
        self.runs_until_trial = 0
        self._pause = _FEWEST_RUNS_BETWEEN_TRIALS
        self._runs = 0
        self._best = [math.inf, math.inf]

    def next_trial_is_inline(self) -> bool:
        self._runs += 1
        return self._runs % 2 == 1

    def record(self, inline: bool, seconds: float) -> None:
        best = self._best
        best[inline] = min(best[inline], seconds)
        if self._runs >= _TRIAL_RUNS and math.inf not in best:
            self.inline = best[False] > best[True] * _POOL_MUST_BEAT
            self.runs_until_trial = self._pause
            self._pause = min(4 * self._pause, _MOST_RUNS_BETWEEN_TRIALS)
            self._runs = 0
            self._best = [seconds * _AGEING for seconds in best]
