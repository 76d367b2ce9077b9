"""Runs an optimized signature, and leaves to the plain one every call that it is not proven right for."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from aiotf._core.job import Job
from aiotf._optimize.threads import ThreadChooser
from aiotf._session.plan import RunOptions, RunPlan
from aiotf._values.dtypes import Array, Shape
from aiotf.errors import DeadlineExceededError, Error

_logger = logging.getLogger("aiotf.optimize")


class OptimizedPlan(RunPlan):
    """Its program and its traits are those of `plain`, so batching judges the signature as it was saved.

    The passes rely on two things. The feeds have the signature's shapes, which is checked here, even for a model that
    does not check them itself. And the checks that they put into `fast` hold, or else that run fails. After any failure
    `plain` runs, and its answer or its error is the caller's. That is safe, since neither writes state.
    """

    def __init__(self, plain: RunPlan, fast: RunPlan, threads: ThreadChooser | None = None) -> None:
        super().__init__(plain.runtime, *plain.elements())
        self.plain, self.fast, self.threads = plain, fast, threads
        self._traits = plain.traits()
        self._declared = [feed.shape for feed in plain.elements().feeds]
        self._last_fitting: list[Any] | None = None
        self._has_warned = False

    def for_feeds(self, arrays: Sequence[Array]) -> RunPlan:
        are_finite = all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f")
        return self if are_finite else self.plain

    def run(
        self, job: Job, arrays: Sequence[Array], options: RunOptions | None = None, keep: frozenset[int] | None = None
    ) -> list[Array]:
        shapes = [array.shape for array in arrays]
        if self._restores or self.runtime.was_restored:  # `fast` has the weights from before it
            if self.runtime.was_restored and not self._has_warned:
                self._has_warned = True
                _logger.warning(
                    "The %s runs unoptimized since its variables were restored. Save it and reload to optimize it.",
                    self.runtime.lifetime.label,
                )
        elif shapes == self._last_fitting or all(map(_fits, shapes, self._declared)):
            self._last_fitting = shapes
            try:
                if self.threads is None or options is not None:
                    return self.fast.run(job, arrays, options, keep)
                return self.threads.run(job, arrays, keep)
            except Error as error:
                if job.stopped or isinstance(error, DeadlineExceededError):
                    raise
                _logger.debug("A call fell back to the signature as saved: %.200r", str(error))
        return self.plain.run(job, arrays, options, keep)


def _fits(shape: tuple[int, ...], declared: Shape) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(x is None or x == y for x, y in zip(declared, shape, strict=True))
