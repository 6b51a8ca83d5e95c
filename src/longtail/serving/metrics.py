"""What a server tells Prometheus. No label is ever a client's text."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from longtail.serving.follower import Follower

_SECONDS = (0.00025, 0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self, followers: Mapping[str, Follower], waiting: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Models(followers))

        def counter(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
            return cache(Counter(f"longtail_{name}", meaning, labels, registry=registry).labels)

        self._requests = counter("requests", "Requests for scores.", "model", "protocol")
        self._errors = counter("errors", "Those that failed, by HTTP status.", "model", "status")
        self._rows = counter("rows", "Rows that were scored.", "model")
        self.refused = counter("refused_versions", "Versions that could not be loaded.", "model")
        seconds = Histogram(
            "longtail_request_seconds",
            "From a request's arrival to its scores.",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._seconds = cache(seconds.labels)
        self.batches = Histogram(
            "longtail_batch_requests",
            "Requests in one run of the dense network.",
            buckets=(1, 2, 4, 8, 16, 32, 64),
            registry=registry,
        )
        queue = Gauge("longtail_queue_depth", "Requests waiting for a worker.", registry=registry)
        queue.set_function(waiting)

    def start(self, model: str) -> None:
        """Counters must be seen at zero, or their first rise is missed."""
        self.refused(model)
        for status in (400, 500, 503):
            self._errors(model, status)

    def answered(self, model: str, protocol: str, rows: int, seconds: float) -> None:
        self._requests(model, protocol).inc()
        self._rows(model).inc(rows)
        self._seconds(model).observe(seconds)

    def failed(self, model: str, protocol: str, status: int) -> None:
        self._requests(model, protocol).inc()
        self._errors(model, status).inc()


class _Models(Collector):
    """Counts of ids start again when a full version is loaded."""

    def __init__(self, followers: Mapping[str, Follower]) -> None:
        self._followers = followers

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"longtail_{name}", meaning, labels=["model"])

        def counter(name: str, meaning: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"longtail_{name}", meaning, labels=["model", "feature"])

        number = gauge("model_version", "The version that is being served.")
        age = gauge("model_age_seconds", "The time since that version was published.")
        share = gauge("unknown_id_share", "Of the ids that were looked up, those with no row.")
        ids = counter("ids", "Ids that were looked up.")
        unknown = counter("unknown_ids", "Those of them that had no row.")
        for name, follower in list(self._followers.items()):
            version = follower.current
            counts = version.routes.counters.copy()
            number.add_metric([name], version.number)
            age.add_metric([name], time.time() - version.manifest.time)
            share.add_metric([name], counts[:, 1].sum() / max(counts[:, 0].sum(), 1))
            for feature, (seen, rowless) in zip(
                version.routes.counted, counts.tolist(), strict=True
            ):
                ids.add_metric([name, feature], seen)
                unknown.add_metric([name, feature], rowless)
        yield from (number, age, share, ids, unknown)
