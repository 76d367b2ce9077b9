"""`Model.profile`: traces a warm run of a signature on a worker, and presents the trace."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiotf._calls.call import Endpoint
from aiotf._core.job import Job
from aiotf._session.plan import RunOptions
from aiotf._session.step import INLINE
from aiotf._session.trace import RunMetadata
from aiotf._util.checks import require_path
from aiotf._values import protos

_SOFTWARE_TRACE = 1
_PLANS_CHOICE = 0  # as RunOptions.inter_op_thread_pool, this leaves the pool to `RunPlan`
# What TensorFlow adds to carry values in, out and between devices.
_PLUMBING = frozenset({"_Arg", "_Retval", "_Send", "_Recv", "_HostSend", "_HostRecv"})
_ROWS_PRINTED = 10
_WIDEST_NAME = 70


@dataclass(frozen=True)
class ProfiledOp:
    """An op of a profiled run: its `name` in the graph, its `type`, and its `seconds` over all of its executions."""

    name: str
    type: str
    seconds: float


class _Span(NamedTuple):
    """One execution of an op, in nanoseconds."""

    start: int
    length: int
    name: str
    type: str
    device: str


class Profile:
    """The time that each op took in one run. Get one from `Model.profile`, and print it for a summary."""

    def __init__(self, spans: Sequence[_Span]) -> None:
        self._spans = sorted(spans)
        totals: Counter[tuple[str, str]] = Counter()
        for span in self._spans:
            totals[span.name, span.type] += span.length
        self._ops = tuple(ProfiledOp(name, kind, length / 1e9) for (name, kind), length in totals.most_common())

    @property
    def ops(self) -> tuple[ProfiledOp, ...]:
        """Each op that ran, slowest first."""
        return self._ops

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace to `path`, which Perfetto opens."""
        require_path("path", path).write_text(json.dumps({"traceEvents": list(self._events())}))

    def __repr__(self) -> str:
        return f"<aiotf.Profile of {self._summary()}>"

    def __str__(self) -> str:
        by_type: dict[str, list[float]] = {}
        for op in self._ops:
            by_type.setdefault(op.type, []).append(op.seconds)
        types = sorted(((sum(times), str(len(times)), kind) for kind, times in by_type.items()), reverse=True)
        ops = [(op.seconds, op.type, _shortened(op.name)) for op in self._ops]
        return "\n\n".join([self._summary(), self._table("ops", "type", types), self._table("type", "op", ops)])

    def _summary(self) -> str:
        return f"{len(self._ops):,} ops, {sum(op.seconds for op in self._ops) * 1e3:,.3f} ms"

    def _table(self, third: str, fourth: str, rows: Sequence[tuple[float, str, str]]) -> str:
        total, shown = sum(row[0] for row in rows) or 1, list(rows[:_ROWS_PRINTED])
        if rest := rows[_ROWS_PRINTED:]:
            shown.append((sum(row[0] for row in rest), "", f"and {len(rest):,} more"))
        cells = [("ms", "share", third, fourth)]
        cells += [(f"{seconds * 1e3:,.3f}", f"{seconds / total:.1%}", a, b) for seconds, a, b in shown]
        width = max(len(row[2]) for row in cells)
        return "\n".join(f"{ms:>10} {share:>6}  {a:<{width}}  {b}" for ms, share, a, b in cells)

    def _events(self) -> Iterator[dict[str, Any]]:
        """A process for each device. TensorFlow names no threads, so ops that overlap are put in separate lanes."""
        lanes: dict[str, list[int]] = {span.device: [] for span in self._spans}  # when each lane is free again
        processes = {device: number for number, device in enumerate(lanes, 1)}
        for device, number in processes.items():
            yield {"ph": "M", "name": "process_name", "pid": number, "args": {"name": device}}
        for span in self._spans:
            ends = lanes[span.device]
            lane = next((index for index, end in enumerate(ends) if end <= span.start), len(ends))
            ends[lane : lane + 1] = [span.start + span.length]
            yield {
                "ph": "X",
                "name": span.type,
                "pid": processes[span.device],
                "tid": len(processes) * (lane + 1) + processes[span.device],  # Perfetto wants it unique
                "ts": (span.start - self._spans[0].start) / 1e3,
                "dur": span.length / 1e3,
                "args": {"name": span.name},
            }


def profile_run(endpoint: Endpoint, job: Job, inputs: Any) -> Profile:
    plan, arrays = endpoint.plan, endpoint.convert(inputs)
    # Both runs stay on this thread where they can. Kernels keep caches for each thread, so only then is the second run
    # sure to be warm. Its ops also take turns, so none is slowed by another. A loop or a queue needs the plan's pool.
    is_straight = plan.runtime.can_run_inline and not (plan.traits().blocks or plan.traits().loops)
    pool = INLINE if is_straight else _PLANS_CHOICE
    for _ in range(2):
        options = RunOptions(protos.RunOptions(trace_level=_SOFTWARE_TRACE, inter_op_thread_pool=pool), True)
        plan.run(job, arrays, options)
    return Profile(list(_read_spans(options.metadata)))


def _read_spans(metadata: bytes) -> Iterator[_Span]:
    for device in RunMetadata.FromString(metadata).step_stats.dev_stats:
        for node in device.node_stats:
            # The label reads "[memory used] name = Type(inputs)".
            kind = node.timeline_label.partition(f"{node.node_name} = ")[2].partition("(")[0]
            if node.node_name != "_SOURCE" and kind not in _PLUMBING:
                yield _Span(node.all_start_nanos, node.all_end_rel_nanos, node.node_name, kind, device.device)


def _shortened(name: str) -> str:
    """Its start is cut, since the names of one graph's ops mostly differ at their ends."""
    return name if len(name) <= _WIDEST_NAME else f"...{name[3 - _WIDEST_NAME :]}"
