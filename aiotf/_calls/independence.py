"""Decides whether an endpoint's rows are independent, so that joining or splitting calls changes no answer.

There are two tests. The graph is read once, for ops that write state or that make a shape depend on values. No
number of good batches removes that doubt, since the first thousand texts may be equally long. Then rows of early
batches are run again singly and compared, before any caller is answered. That finds rows that mix, and padding
that the model does not ignore.
"""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from aiotf._calls.batch_layout import Key, Layout
from aiotf._calls.batching import Batching
from aiotf._calls.call import Endpoint
from aiotf._core.job import Job
from aiotf._core.lock import LOCK
from aiotf._program.kinds import is_random
from aiotf._program.value_flow import ValueFlow
from aiotf._util.messages import shape_text
from aiotf._values.dtypes import Array
from aiotf.errors import Error, InvalidArgumentError

_logger = logging.getLogger("aiotf")

# What a batch can show. One of a single row, repeated, says nothing of how different rows mix.
_REPEATED, _DIFFERENT, _PADDED = range(3)
_BATCHES_TO_PROVE = 3
# Rows may mix only for some values, so one batch in so many is checked for good.
_SPOT_CHECK_EVERY = 128
# To tell randomness from mixing, a row that disagrees runs so many times in each way.
_DRAWS = 6
_MOST_REMEMBERED = 4096
_HALF_PRECISION_ROUNDING = 2e-2


class NotBatchable(Exception):
    """No caller has been answered from the batch, and nothing has been written. The log has the reason."""


class Independence:
    """Workers share it without LOCK, except for the verdict: a lost update only means one more check."""

    consequence = "runs unbatched"  # what the log says of the endpoint, once it is refused

    def __init__(self, endpoint: Endpoint, layout: Layout, settings: Batching) -> None:
        self._endpoint = endpoint
        self._layout = layout
        self._assumed = settings.assume_independent
        self._sizes = tuple(settings.allowed_sizes)
        self._refused = self._doubt_cleared = False
        self._agreed: Counter[int] = Counter()  # batches, by what they show
        self._agreed_for: set[tuple[int, int]] = set()  # the same, with the hash of each key
        self._checked_contents: set[int] = set()
        self._random_outputs: set[int] = set()
        self._batch_numbers = itertools.count(1)

    @functools.cached_property
    def _findings(self) -> ValueFlow:
        plan = self._endpoint.plan
        return ValueFlow(plan.program(), plan.feed_names)

    @property
    def writer(self) -> str:
        """The op that writes state, if there is one. Such a run is never split or repeated."""
        return self._endpoint.plan.traits().writer

    def require_no_doubt(self) -> None:
        if self._refused:
            raise NotBatchable
        if self._doubt_cleared:
            return
        for label, shape in self._layout.outputs:
            if shape is not None and shape[:1] != (None,):
                self._refuse(f"{label} has shape {shape_text(shape)}, and so not a row for each row of input.")
        if not self._assumed and self.writer:
            self._refuse(f"The {self.writer} writes state.", may_be_assumed=True)
        if not self._assumed and (shaper := self._findings.shaper):
            self._refuse(f"The {shaper} makes a shape depend on the inputs' values.", may_be_assumed=True)
        self._doubt_cleared = True

    def check(
        self, job: Job, key: Key, parts: Sequence[Sequence[Array]], batch: list[Array], results: list[Array] | None
    ) -> None:
        """Raise unless `results` may be shared out. `batch` is the `parts`, joined, padded and filled.

        Without results, the batch is run here if there is a need.
        """
        layout = self._layout
        size = layout.rows_of(key, batch)
        if results is not None:
            self._check_rows(results, size)
        if self._assumed or size == 1:
            return
        kind = _PADDED if layout.has_padding(key, parts, batch) else _DIFFERENT
        is_spot_check = next(self._batch_numbers) % _SPOT_CHECK_EVERY == 0
        if self._is_proved(kind, key) and not is_spot_check:
            return
        odd_row = layout.first_different_row(key, batch)
        kind = _REPEATED if not odd_row and kind != _PADDED else kind
        contents = layout.digest(key, batch)
        if contents in self._checked_contents or (self._is_proved(kind, key) and not is_spot_check):
            return
        run = functools.partial(self._endpoint.plan.for_feeds(batch).run, job)  # so that rows are rounded alike
        if results is None:
            results = run(batch)
            self._check_rows(results, size)

        rows = layout.single_rows(key, parts)
        chosen = {len(rows) - 1}
        if kind == _PADDED:
            chosen = {min(range(len(rows)), key=lambda index: layout.row_size(key, rows[index][0]))}
        if self._agreed[kind] < _BATCHES_TO_PROVE and kind != _REPEATED:
            chosen |= {0, odd_row, len(rows) - 1}
        for index in chosen:
            arrays, place = rows[index]
            row = layout.select(key, arrays, slice(place, place + 1))
            self._compare(run, key, row, index, batch, results, kind == _PADDED)

        if len(self._checked_contents) >= _MOST_REMEMBERED:
            self._checked_contents, self._agreed_for = set(), set()
        self._checked_contents.add(contents)
        self._agreed_for.add((kind, hash(key)))
        self._agreed[kind] += 1

    def check_parts_agree(self, parts: Sequence[Sequence[Array]]) -> None:
        """For the outputs of one call that ran in parts."""
        for (label, _), pieces in zip(self._layout.outputs, zip(*parts, strict=True), strict=True):
            if len({piece.shape[1:] for piece in pieces}) > 1:
                self._refuse(f"{label} has rows whose shape depends on the other rows.")

    def note_failure_when_joined(self, error: Error) -> None:
        if not self._assumed:
            self._note_refusal(f"It fails on calls that succeed apart: {error}")

    def _is_proved(self, kind: int, key: Key) -> bool:
        return self._agreed[kind] >= _BATCHES_TO_PROVE and (kind, hash(key)) in self._agreed_for

    def _check_rows(self, results: Sequence[Array], rows: int) -> None:
        for (label, _), result in zip(self._layout.outputs, results, strict=True):
            if not result.ndim or len(result) != rows:
                reason = f"{label} has shape {shape_text(result.shape)} for {rows} row{'s' * (rows != 1)} of input."
                if not self.writer:
                    self._refuse(reason)
                self._note_refusal(reason)
                raise InvalidArgumentError(f"{reason} The batch has written state, so it was not run again.")

    def _compare(
        self,
        run: Callable[[Sequence[Array]], list[Array]],
        key: Key,
        row: list[Array],
        index: int,
        batch: list[Array],
        results: list[Array],
        is_padded: bool,
    ) -> None:
        try:
            alone = run(row)
        except InvalidArgumentError as error:
            if not self._sizes:
                self._refuse(f"It fails on a row alone that succeeds in a batch: {error}")
            row = self._layout.select(key, row, np.zeros(self._sizes[0], int))  # the model insists on its sizes
            alone = run(row)
        self._check_rows(alone, self._layout.rows_of(key, row))
        draws: list[tuple[list[Array], list[Array]]] = []
        for position, (label, _) in enumerate(self._layout.outputs):
            own, shared = alone[position][:1], results[position][index : index + 1]
            corner = self._layout.own_part(position, own, row, batch) if is_padded and own.ndim == shared.ndim else ()
            if shared[corner].shape != own.shape:
                self._refuse(f"{label} has rows whose shape depends on the other rows.")
            margin = self._margin(results[position])
            if position in self._random_outputs or _distance(own, shared[corner]) <= margin:
                continue
            draws = draws or [(run(row), run(batch)) for _ in range(_DRAWS)]
            singly = [single[position][:1] for single, _ in draws]
            together = [joined[position][index : index + 1][corner] for _, joined in draws]
            spread = max(_distance(a, b) for found in (singly, together) for a, b in itertools.combinations(found, 2))
            if min(_distance(a, b) for a in singly for b in together) > 2 * spread + margin:
                cause = "the padding or on the other rows" if is_padded else "the other rows"
                self._refuse(f"{label} depends on {cause} of a batch.")
            if spread > margin and any(map(is_random, self._endpoint.plan.traits().op_types)):
                self._random_outputs.add(position)

    def _margin(self, output: Array) -> float:
        if not _is_inexact(output):
            return 0.0
        sizes = np.abs(_widened(output))
        is_coarse = output.itemsize == 2 or self._findings.uses_half_precision
        rounding = max(self._endpoint.rounding, _HALF_PRECISION_ROUNDING * is_coarse)
        return rounding * float(sizes.max(where=np.isfinite(sizes), initial=0))

    def _refuse(self, reason: str, may_be_assumed: bool = False) -> NoReturn:
        self._note_refusal(reason, may_be_assumed)
        raise NotBatchable from None

    def _note_refusal(self, reason: str, may_be_assumed: bool = False) -> None:
        with LOCK:
            is_first, self._refused = not self._refused, True
        if is_first:
            text = f"{self._endpoint.label} {self.consequence}. {' '.join(reason.split())}"
            remedy = " If its rows are independent all the same, pass {}." * may_be_assumed
            wording = {"for_command_line": text + remedy.format("--assume-independent")}
            _logger.warning("%s%s", text, remedy.format("Batching(assume_independent=True)"), extra=wording)


def _is_inexact(array: Array) -> bool:
    return array.dtype.kind not in "biuO"


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if array.itemsize == 2 else array


def _distance(first: Array, second: Array) -> float:
    """The largest difference between two elements. Values that are not numbers are 0 or 1 apart."""
    if first.shape != second.shape:
        return np.inf
    if not _is_inexact(first):
        return float(np.any(first != second))
    first, second = _widened(first), _widened(second)
    differs = (first != second) & ~(np.isnan(first) & np.isnan(second))
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(first[differs] - second[differs]), nan=np.inf).max(initial=0))
