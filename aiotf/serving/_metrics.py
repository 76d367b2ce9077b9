"""Prometheus metrics. Labels come from the app's own names and never from a request, so their number is bounded."""

from collections.abc import Collection, Iterator

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from aiotf.serving._served import Served

CONTENT_TYPE = (b"content-type", b"text/plain; version=0.0.4; charset=utf-8")

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics(Collector):
    """With a registry of its own, so that one process can hold several apps."""

    def __init__(self, models: Collection[Served]) -> None:
        self._models = models
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._requests = Histogram(
            "aiotf_request_seconds",
            "Time from a request's arrival to its answer.",
            ["model", "method", "status"],
            buckets=_SECONDS,
            registry=self._registry,
        )
        self._series: dict[tuple[str, str, int], Histogram] = {}  # `labels` is slow

    def observe(self, model: str, method: str, status: int, seconds: float) -> None:
        key = model, method, status
        if key not in self._series:
            self._series[key] = self._requests.labels(*key)
        self._series[key].observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        labels = ["model"]
        version = GaugeMetricFamily("aiotf_model_version", "The version that serves.", labels=labels)
        failed = CounterMetricFamily("aiotf_failed_reloads", "New versions that did not load.", labels=labels)
        queued = GaugeMetricFamily("aiotf_queued_calls", "Calls that wait for a worker.", labels=labels)
        running = GaugeMetricFamily("aiotf_running_calls", "Calls that TensorFlow is running.", labels=labels)
        waits = SummaryMetricFamily("aiotf_wait_seconds", "Time that calls spent in the queue.", labels=labels)
        runs = SummaryMetricFamily("aiotf_run_seconds", "Time that runs took.", labels=labels)
        batches = SummaryMetricFamily("aiotf_batch_rows", "Rows in batched runs.", labels=labels)
        for served in self._models:
            if served.model is None:
                continue
            name, stats = [served.name], served.model.stats()
            version.add_metric(name, served.version)
            failed.add_metric(name, served.failed_reloads)
            queued.add_metric(name, stats.queued)
            running.add_metric(name, stats.running)
            waits.add_metric(name, stats.wait_time.count, stats.wait_time.total)
            runs.add_metric(name, stats.run_time.count, stats.run_time.total)
            sizes = stats.batch_sizes
            batches.add_metric(name, sum(sizes.values()), sum(size * count for size, count in sizes.items()))
        yield from (version, failed, queued, running, waits, runs, batches)
