"""Runs a version's signatures before it serves, since TensorFlow optimizes and prepares each on its first run."""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any, Final, Literal, TypeAlias, cast

import numpy as np

from aiotf._core.job import Job
from aiotf._formats.columns import is_table
from aiotf._model.made_inputs import made_inputs
from aiotf._model.signature import SignatureEndpoint
from aiotf._model.warmup_requests import REQUESTS_FILE, recorded_requests
from aiotf._session.plan import RunOptions
from aiotf._util.messages import listing
from aiotf._values import protos
from aiotf.errors import DeadlineExceededError, Error, InvalidArgumentError

AUTO: Final = "auto"
Warmup: TypeAlias = list[Any] | Literal["auto"]

_logger = logging.getLogger("aiotf")
_LONGEST_LOOP_MS = 10_000
_MOST_REQUESTS_AS_SAMPLES = 16


class _RepeatedAuto(str):
    times: int


def auto_with_repeats(times: int) -> str:
    """A `warmup=` that equals "auto", and runs each recorded request `times` times."""
    warmup = _RepeatedAuto(AUTO)
    warmup.times = times
    return warmup


def require_warmup(warmup: Any) -> Warmup:
    if warmup is None:
        return []
    if isinstance(warmup, str) and warmup == AUTO:
        return cast(Warmup, warmup)
    if isinstance(warmup, (Mapping, np.ndarray)) or is_table(warmup):
        return [warmup]
    if not isinstance(warmup, (list, tuple)):
        raise InvalidArgumentError(
            f"warmup must be 'auto', a dict or array of inputs, or a list of those, not {warmup!r}."
        )
    return list(warmup)


def warm_up(
    job: Job,
    warmup: Warmup,
    folder: Path,
    files: Path | None,
    find: Callable[[Any], SignatureEndpoint],
    runnable: list[str],
) -> None:
    """`folder` and `files` are as in `Opened`. `find` gives the endpoint of each signature in `runnable`."""
    start, times = monotonic(), warmup.times if isinstance(warmup, _RepeatedAuto) else 1
    if warmup != AUTO:
        samples = [sample if _names_signature(sample) else (None, sample) for sample in warmup]
        count = _run_samples(job, samples, find, f"The warm-up of {folder} failed.")
        what = count and f"the given samples ({count})"
    elif files and (count := _replay(job, files / REQUESTS_FILE, folder / REQUESTS_FILE, find, times)):
        what = f"its recorded requests ({count})"
    else:
        names = [name for name in runnable if _run_made_input(job, find(name), folder)]
        what = len(names) and f"made inputs for {listing(names)}"
    if what:
        _logger.info("Warmed up %s in %.2f s, with %s.", folder, monotonic() - start, what)


def samples_by_signature(
    warmup: Warmup, files: Path | None, find: Callable[[Any], SignatureEndpoint]
) -> dict[str, list[Any]]:
    """The given samples, or else the first recorded requests. It is for `warm_up` to report what is wrong with them."""
    given = [] if warmup == AUTO else [sample if _names_signature(sample) else (None, sample) for sample in warmup]
    found: dict[str, list[Any]] = {}
    with contextlib.suppress(Error):
        recorded = recorded_requests(files / REQUESTS_FILE) if files else ()
        for name, inputs in given or islice(recorded, _MOST_REQUESTS_AS_SAMPLES):
            found.setdefault(find(name).name, []).append(inputs)
    return found


def try_made_inputs(job: Job, endpoint: SignatureEndpoint) -> dict[str, Any]:
    """Run made inputs until the graph accepts one, and return that. Raises the first refusal if it accepts none."""
    refusals: list[Error] = []
    for inputs in made_inputs(endpoint.signature):
        # A loop may never end on a value that its author did not expect.
        limit = protos.RunOptions(timeout_in_ms=_LONGEST_LOOP_MS)
        options = RunOptions(limit, False) if endpoint.plan.traits().loops else None
        try:
            endpoint.plan.run(job, endpoint.convert(inputs), options)
        except Error as error:
            if job.stopped or isinstance(error, DeadlineExceededError):
                raise
            refusals.append(error.with_traceback(None))
        else:
            return inputs
    raise refusals.pop(0) if refusals else InvalidArgumentError("Its inputs are opaque or too large to make.")


def _names_signature(sample: Any) -> bool:
    return isinstance(sample, tuple) and len(sample) == 2 and isinstance(sample[0], str)


def _replay(job: Job, file: Path, known_as: Path, find: Callable[[Any], SignatureEndpoint], times: int) -> int:
    if not os.path.lexists(file):
        return 0
    failure = f"The warm-up from {known_as} failed: mend or remove that file, or turn the warm-up off."
    return _run_samples(job, (request for request in recorded_requests(file) for _ in range(times)), find, failure)


def _run_samples(job: Job, samples: Any, find: Callable[[Any], SignatureEndpoint], failure: str) -> int:
    count = 0
    try:
        for name, inputs in samples:
            find(name).warm_up(job, inputs)
            count += 1
    except Error as error:
        raise type(error)(f"{failure} {error}") from None
    return count


def _run_made_input(job: Job, endpoint: SignatureEndpoint, folder: Path) -> bool:
    if side_effect := endpoint.plan.traits().side_effect:
        _logger.info("%r of %s is not warmed up, since %s.", endpoint.name, folder, side_effect)
        return False
    try:
        # The second run is as a call's would be: batched, and with no limit on its time.
        endpoint.warm_up(job, try_made_inputs(job, endpoint))
    except Error as error:
        if job.stopped:
            raise
        _logger.info("%r of %s refused a made input, so it is only partly warm: %r", endpoint.name, folder, str(error))
        return False
    return True
