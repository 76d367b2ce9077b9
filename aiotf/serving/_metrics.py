"""Prometheus metrics. Labels come from the app's own names and never from a request, so their number is bounded.

They are kept as plain numbers: those are several times cheaper to update than prometheus_client's objects, and can be
sent between worker processes and added up.
"""

import itertools
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from aiotf import CallInfo, Model

# A metric's name and its labels' values -> its numbers. A histogram has a count for each bucket, and then the sum.
Samples = dict[tuple[str, ...], list[float]]

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
_REQUESTS, _VERSION, _FAILED = "aiotf_request_seconds", "aiotf_model_version", "aiotf_failed_reloads"
_WAITS, _RUNS = "aiotf_call_wait_seconds", "aiotf_call_run_seconds"
_FAMILIES: dict[str, tuple[Callable[..., Metric], str]] = {
    _REQUESTS: (HistogramMetricFamily, "Time from a request's arrival to its answer."),
    _WAITS: (HistogramMetricFamily, "Time that a call spent in the queue."),
    _RUNS: (HistogramMetricFamily, "Time that a call's run took, be that a batch's."),
    _VERSION: (GaugeMetricFamily, "The highest version that serves."),
    _FAILED: (CounterMetricFamily, "New versions that did not load."),
    "aiotf_queued_calls": (GaugeMetricFamily, "Calls that wait for a worker."),
    "aiotf_running_calls": (GaugeMetricFamily, "Calls that TensorFlow is running."),
    "aiotf_wait_seconds": (SummaryMetricFamily, "Time that calls spent in the queue."),
    "aiotf_run_seconds": (SummaryMetricFamily, "Time that runs took."),
    "aiotf_batch_rows": (SummaryMetricFamily, "Rows in batched runs."),
}


class Metrics:
    """The numbers of one app. `samples` may be called from any thread."""

    extra_path: str | None = None  # where REST serves them beside its usual paths

    def __init__(self, highest_versions: Callable[[], Mapping[str, int]]) -> None:
        self._highest_versions = highest_versions
        self._histograms: Samples = defaultdict(lambda: [0.0] * (len(_SECONDS) + 2))
        self._lock = threading.Lock()  # so that a closing model counts once: in `_watched` or in `_totals`
        self._watched: list[tuple[str, Model]] = []
        self._totals: Samples = {}
        # A worker process replaces this with a function that gathers the samples of all workers. It may block.
        self.gather: Callable[[], Samples] = self.samples

    def observe_request(self, model: str, method: str, status: int, seconds: float) -> None:
        cells = self._histograms[_REQUESTS, model, method, str(status)]
        cells[bisect_left(_SECONDS, seconds)] += 1
        cells[-1] += seconds

    def call_observer(self, name: str) -> Callable[[CallInfo], None]:
        """An `on_call=` for `Model.load`, which records each call's time in the queue and in TensorFlow."""
        waits, runs = self._histograms[_WAITS, name], self._histograms[_RUNS, name]

        def observe(call: CallInfo) -> None:
            waits[bisect_left(_SECONDS, call.wait_time)] += 1
            waits[-1] += call.wait_time
            if call.run_time:
                runs[bisect_left(_SECONDS, call.run_time)] += 1
                runs[-1] += call.run_time

        return observe

    def count_failed_reload(self, name: str) -> None:
        with self._lock:
            self._totals = add_up([self._totals, {(_FAILED, name): [1]}])

    def watch(self, name: str, model: Model) -> None:
        with self._lock:
            self._watched.append((name, model))

    def forget(self, model: Model) -> None:
        """Stop reading a closed model. Its counts move to the totals, since a Prometheus counter must never fall."""
        with self._lock:
            final = [without_gauges(_samples_of(*entry)) for entry in self._watched if entry[1] is model]
            self._totals = add_up([self._totals, *final])
            self._watched = [entry for entry in self._watched if entry[1] is not model]

    def samples(self) -> Samples:
        versions: Samples = {(_VERSION, name): [number] for name, number in self._highest_versions().items()}
        with self._lock:
            models = itertools.starmap(_samples_of, self._watched)
            return add_up([self._histograms.copy(), versions, self._totals, *models])

    def render(self) -> bytes:
        return generate_latest(_Families(self.gather()))


def add_up(parts: Iterable[Samples]) -> Samples:
    total: Samples = {}
    for part in parts:
        for key, numbers in part.items():
            combine = max if key[0] == _VERSION else sum
            total[key] = list(map(combine, zip(total[key], numbers, strict=True))) if key in total else list(numbers)
    return total


def without_gauges(samples: Samples) -> Samples:
    """The samples that outlast the model or process that they describe: counts and sums, but no current states."""
    return {key: numbers for key, numbers in samples.items() if _FAMILIES[key[0]][0] is not GaugeMetricFamily}


def _samples_of(name: str, model: Model) -> Samples:
    stats = model.stats()
    sizes = stats.batch_sizes
    return {
        (_FAILED, name): [0],
        ("aiotf_queued_calls", name): [stats.queued],
        ("aiotf_running_calls", name): [stats.running],
        ("aiotf_wait_seconds", name): [stats.wait_time.count, stats.wait_time.total],
        ("aiotf_run_seconds", name): [stats.run_time.count, stats.run_time.total],
        ("aiotf_batch_rows", name): [sum(sizes.values()), sum(size * count for size, count in sizes.items())],
    }


class _Families(Collector):
    def __init__(self, samples: Samples) -> None:
        self._samples = samples

    def collect(self) -> Iterator[Metric]:
        for name, (kind, meaning) in _FAMILIES.items():
            family = kind(name, meaning, labels=["model", "method", "status"] if name == _REQUESTS else ["model"])
            for key, numbers in self._samples.items():
                if key[0] != name:
                    continue
                if isinstance(family, HistogramMetricFamily):
                    buckets = zip([*map(str, _SECONDS), "+Inf"], itertools.accumulate(numbers[:-1]), strict=True)
                    family.add_metric(key[1:], list(buckets), numbers[-1])
                else:
                    family.add_metric(key[1:], *numbers)  # type: ignore[attr-defined]
            yield family
