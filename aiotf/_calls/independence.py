"""Decides whether an endpoint's rows are independent, so that joining or splitting calls changes no answer.

The graph is read for ops that write state, and `_program/rows` follows the rows through it. That proves them
independent, finds an op that joins them, or cannot tell. If it cannot tell, rows of early batches are run again singly
and compared, before any caller is answered. Whether a model ignores padding is always found in that way.
"""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from aiotf._calls.batch_layout import SHARED, Key, Layout
from aiotf._calls.batching import Batching
from aiotf._calls.call import Endpoint
from aiotf._core.job import Job
from aiotf._core.lock import LOCK
from aiotf._graph.analysis import add_shapes, ancestors
from aiotf._program.kinds import RANKINGS, is_random
from aiotf._program.rows.proof import Input, Verdict, judge_rows
from aiotf._util.messages import shape_text
from aiotf._values.dtypes import Array, DType, Shape
from aiotf.errors import Error, InvalidArgumentError

_logger = logging.getLogger("aiotf")

# What a batch can show. One of a single row, repeated, says nothing of how different rows mix.
_REPEATED, _DIFFERENT, _PADDED = range(3)
_FIRST_BATCHES = 3  # of each kind, which are compared
# Rows may mix only for some values, so after those, one batch in 128 is compared.
_SPOT_CHECK_EVERY = 128
# To tell randomness from mixing, a row that disagrees runs six times alone and six times in its batch.
_DRAWS = 6
_MOST_REMEMBERED = 4096
_HALF_PRECISION_ROUNDING = 2e-2
# Rounding can swap a near tie in a ranking. So in a model that ranks, this share of a row's elements may differ.
_SWAPPED_SHARE = 0.05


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
        self._refused = self._is_sampled = False
        # The forms of call that the graph has been read for: each input's role, rank and, for a flag, value.
        self._forms_read: set[tuple[tuple[int, int, bool | None], ...]] = set()
        self._agreed: Counter[int] = Counter()  # the batches that agreed with lone runs, by kind
        self._agreed_for: set[tuple[int, int]] = set()  # each such kind of batch, with the hash of its key
        self._sizes_compared: set[int] = set()
        self._checked_contents: set[int] = set()
        self._random_outputs: set[int] = set()
        self._batch_numbers = itertools.count(1)

    @functools.cached_property
    def _uses_half_precision(self) -> bool:
        casts = (node for node in self._endpoint.saved_plan.program().all_nodes() if node.op == "Cast")
        return any(node.attr["DstT"].type in (DType.float16, DType.bfloat16) for node in casts)

    @property
    def _is_proven(self) -> bool:
        return bool(self._forms_read) and not self._is_sampled

    @property
    def writer(self) -> str:
        """The op that writes state, if there is one. Such a run is never split or repeated."""
        return self._endpoint.saved_plan.traits().writer

    def require_joinable(self, key: Key | None, arrays: Sequence[Array]) -> None:
        """Raise if the graph shows that calls like this one may not be joined or split."""
        if self._refused:
            raise NotBatchable
        if key is None:
            return
        form = tuple([(role, array.ndim, _flag(array)) for (role, _), array in zip(key, arrays, strict=True)])
        if form in self._forms_read:
            return
        for label, shape in self._layout.outputs:
            if shape is not None and shape[:1] != (None,):
                reason = f"{label} has shape {shape_text(shape)}, and so not a row for each row of input."
                self._refuse(reason, may_be_assumed=False)
        if not self._assumed:
            verdict = Verdict(f"The {self.writer} writes state.") if self.writer else self._follow_rows(form)
            if verdict.refusal:
                self._refuse(verdict.refusal)
            if verdict.doubt:
                self._note_doubt(verdict.doubt)
        self._forms_read.add(form)

    def _follow_rows(self, form: Sequence[tuple[int, int, bool | None]]) -> Verdict:
        plan = self._endpoint.saved_plan
        run, program = plan.elements(), plan.program()
        add_shapes(program, ancestors(run.roots, set(run.feeds)))
        feeds = {
            feed.name: Input(_shape_of_rank(feed.shape, rank), role != SHARED, flag)
            for feed, (role, rank, flag) in zip(run.feeds, form, strict=True)
        }
        labels = (label for label, _ in self._layout.outputs)
        return judge_rows(program, feeds, dict(zip(labels, plan.fetch_names, strict=True)))

    def _note_doubt(self, cause: str) -> None:
        with LOCK:
            is_first, self._is_sampled = not self._is_sampled, True
        if is_first:
            _logger.info(
                "%s is batched on the evidence of a sample, since its rows cannot be followed through the %s. Some "
                "rows are compared with lone runs, which can miss rows that mix only for rare values. "
                "Batching(assume_independent=True) skips that.",
                *(self._endpoint.label, cause),
            )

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
        if kind != _PADDED and self._is_proven and self._agreed[_DIFFERENT] + self._agreed[_REPEATED]:
            return  # one batch has confirmed the proof
        is_spot_check = next(self._batch_numbers) % _SPOT_CHECK_EVERY == 0
        # A model that could not be followed may do something else for another number of rows.
        is_spot_check |= self._is_sampled and size not in self._sizes_compared
        if self._was_compared(kind, key) and not is_spot_check:
            return
        odd_row = layout.first_different_row(key, batch)
        kind = _REPEATED if not odd_row and kind != _PADDED else kind
        contents = layout.digest(key, batch)
        if contents in self._checked_contents or (self._was_compared(kind, key) and not is_spot_check):
            return
        run = functools.partial(self._endpoint.plan.for_feeds(batch).run, job)  # so that rows are rounded alike
        if results is None:
            results = run(batch)
            self._check_rows(results, size)

        rows = layout.single_rows(key, parts)
        chosen = {len(rows) - 1}
        if kind == _PADDED:
            chosen = {min(range(len(rows)), key=lambda index: layout.row_size(key, rows[index][0]))}
        if self._agreed[kind] < _FIRST_BATCHES and kind != _REPEATED:
            chosen |= {0, odd_row, len(rows) - 1}
        floats_only = self._is_proven and (kind != _PADDED or self._was_compared(kind, key))
        for index in chosen:
            arrays, place = rows[index]
            row = layout.select(key, arrays, slice(place, place + 1))
            self._compare(run, key, row, index, batch, results, kind == _PADDED, floats_only)

        if len(self._checked_contents) >= _MOST_REMEMBERED:
            self._checked_contents, self._agreed_for = set(), set()
        self._checked_contents.add(contents)
        self._agreed_for.add((kind, hash(key)))
        self._agreed[kind] += 1
        self._sizes_compared.add(size)

    def check_parts_agree(self, parts: Sequence[Sequence[Array]]) -> None:
        """For the outputs of one call that ran in parts."""
        for (label, _), pieces in zip(self._layout.outputs, zip(*parts, strict=True), strict=True):
            if len({piece.shape[1:] for piece in pieces}) > 1:
                self._refuse(f"{label} has rows whose shape depends on the other rows.", may_be_assumed=False)

    def note_failure_when_joined(self, error: Error) -> None:
        if not self._assumed:
            self._note_refusal(f"It fails on calls that succeed apart: {error}")

    def _was_compared(self, kind: int, key: Key) -> bool:
        return self._agreed[kind] >= _FIRST_BATCHES and (kind, hash(key)) in self._agreed_for

    def _check_rows(self, results: Sequence[Array], rows: int) -> None:
        for (label, _), result in zip(self._layout.outputs, results, strict=True):
            if not result.ndim or len(result) != rows:
                reason = f"{label} has shape {shape_text(result.shape)} for {rows} row{'s' * (rows != 1)} of input."
                if not self.writer:
                    self._refuse(reason, may_be_assumed=False)
                self._note_refusal(reason, may_be_assumed=False)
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
        floats_only: bool,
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
            if position in self._random_outputs or (floats_only and not _is_inexact(own)):
                continue
            differing = np.count_nonzero(_distances(own, shared[corner]) > margin)
            if not differing or (self._may_swap(own, is_padded) and differing <= _SWAPPED_SHARE * own.size):
                continue
            draws = draws or [(run(row), run(batch)) for _ in range(_DRAWS)]
            singly = [single[position][:1] for single, _ in draws]
            together = [joined[position][index : index + 1][corner] for _, joined in draws]
            spread = max(_distance(a, b) for found in (singly, together) for a, b in itertools.combinations(found, 2))
            if min(_distance(a, b) for a in singly for b in together) > 2 * spread + margin:
                cause = "the padding or on the other rows" if is_padded else "the other rows"
                self._refuse(f"{label} depends on {cause} of a batch.")
            if spread > margin and any(map(is_random, self._endpoint.saved_plan.traits().op_types)):
                self._random_outputs.add(position)

    def _may_swap(self, output: Array, is_padded: bool) -> bool:
        """Whether a near tie may explain a difference. For floats, such as ranked items' prices, nothing else may."""
        ranks = not RANKINGS.isdisjoint(self._endpoint.saved_plan.traits().op_types)
        return ranks and (not _is_inexact(output) or (self._is_proven and not is_padded))

    def _margin(self, output: Array) -> float:
        if not _is_inexact(output):
            return 0.0
        sizes = np.abs(_widened(output))
        is_coarse = output.itemsize == 2 or self._uses_half_precision
        rounding = max(self._endpoint.rounding, _HALF_PRECISION_ROUNDING * is_coarse)
        return rounding * float(sizes.max(where=np.isfinite(sizes), initial=0))

    def _refuse(self, reason: str, may_be_assumed: bool = True) -> NoReturn:
        self._note_refusal(reason, may_be_assumed)
        raise NotBatchable from None

    def _note_refusal(self, reason: str, may_be_assumed: bool = True) -> None:
        with LOCK:
            is_first, self._refused = not self._refused, True
        if is_first:
            text = f"{self._endpoint.label} {self.consequence}. {' '.join(reason.split())}"
            remedy = " If its rows are independent all the same, pass {}." * may_be_assumed
            wording = {"for_command_line": text + remedy.format("--assume-independent")}
            _logger.warning("%s%s", text, remedy.format("Batching(assume_independent=True)"), extra=wording)


def _shape_of_rank(shape: Shape, rank: int) -> Shape:
    return shape if shape is not None and len(shape) == rank else (None,) * rank


def _flag(array: Array) -> bool | None:
    return bool(array) if not array.ndim and array.dtype.kind == "b" else None


def _is_inexact(array: Array) -> bool:
    return array.dtype.kind not in "biuO"


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if array.itemsize == 2 else array


def _distance(first: Array, second: Array) -> float:
    return float(_distances(first, second).max(initial=0)) if first.shape == second.shape else np.inf


def _distances(first: Array, second: Array) -> Array:
    """Between each two elements that differ. Values that are not numbers are 1 apart."""
    if not _is_inexact(first):
        return np.ones(np.count_nonzero(first != second))
    first, second = _widened(first), _widened(second)
    differs = (first != second) & ~(np.isnan(first) & np.isnan(second))
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.abs(first[differs] - second[differs]), nan=np.inf))
