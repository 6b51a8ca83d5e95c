"""What a server tells Prometheus. No label is ever a client's text."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from longtail.serving.feeding import Columns
from longtail.serving.follower import Follower
from longtail.serving.refusals import log
from longtail.serving.routes import Routes
from longtail.serving.server.traffic import Traffic
from longtail.serving.server.workers import Scores
from longtail.serving.version import Job, Version

_SECONDS = (0.00025, 0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)
_TICK = 0.1  # Seconds.
_SHARE = 0.005  # Of the time, at most this much goes on reading the requests of all the models.

_Watched = tuple[str, Routes, Traffic]


class Metrics:
    def __init__(self, followers: Mapping[str, Follower], waiting: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Models(followers))
        self._followers, self._closing = followers, threading.Event()
        self._traffic: dict[str, Traffic] = {}
        registry.register(_Drift(self._digested))
        self._digester = threading.Thread(target=self._digest, name="longtail-metrics", daemon=True)
        self._digester.start()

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
        self._traffic[model] = Traffic()
        self.refused(model)
        for status in (400, 500, 503):
            self._errors(model, status)

    def close(self) -> None:
        self._closing.set()
        self._digester.join()

    def asked(self, model: str, version: Version, job: Job, columns: Columns) -> None:
        if job.rows:
            self._traffic[model].asked(version.routes, job.route, columns)

    def answered(self, model: str, protocol: str, scores: Scores, seconds: float) -> None:
        self._traffic[model].answered(scores.outputs)
        self._requests(model, protocol).inc()
        self._rows(model).inc(scores.rows)
        self._seconds(model).observe(seconds)

    def failed(self, model: str, protocol: str, status: int) -> None:
        self._requests(model, protocol).inc()
        self._errors(model, status).inc()

    def _digest(self) -> None:
        trouble = ""
        while not self._closing.wait(_TICK):
            try:
                self._digested()
            except Exception as error:  # What waits to be digested must never pile up.
                if trouble != (trouble := type(error).__name__):
                    log.exception("cannot count some requests")

    def _digested(self) -> list[_Watched]:
        """Each model that is loaded, with its traffic brought up to date."""
        followers = list(self._followers.items())
        models = [(name, one.current.routes, self._traffic[name]) for name, one in followers]
        for _, routes, traffic in models:
            traffic.digest(routes, _SHARE / len(models))
        return models


class _Drift(Collector):
    """Each output's distribution, and how each feature's recent rows compare with training's."""

    def __init__(self, models: Callable[[], list[_Watched]]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"longtail_{name}", meaning, labels=["model", "feature"])

        # The library's own family leaves out the sum and the count if a bound is negative.
        outputs = Metric("longtail_output", "What the model has answered.", "histogram")
        missing = gauge("missing_share", "Of the recent rows, those that lack the feature.")
        trained = gauge("training_missing_share", "Of the training rows, those that lacked it.")
        drift = gauge("drift", "How unlike training's its recent rows are, from 0 to 1.")
        for model, routes, traffic in self._models():
            for output, buckets, total in traffic.distributions(routes.layout):
                labels = {"model": model, "output": output}
                for bound, count in buckets:
                    bounded = labels | {"le": "+Inf" if bound == math.inf else str(bound)}
                    outputs.add_sample("longtail_output_bucket", bounded, count)
                outputs.add_sample("longtail_output_count", labels, buckets[-1][1])
                outputs.add_sample("longtail_output_sum", labels, total)
            for feature, summary in routes.layout.summaries.items():
                trained.add_metric([model, feature], summary.missing)
            for figures in traffic.figures():
                missing.add_metric([model, figures.feature], figures.missing)
                if figures.drift is not None:
                    drift.add_metric([model, figures.feature], figures.drift)
        yield from (outputs, missing, trained, drift)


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
        keys = counter("join_keys", "Keys that were looked up in a side table.")
        unjoined = counter("unknown_join_keys", "Those of them that it lacks.")
        for name, follower in list(self._followers.items()):
            version = follower.current
            for key, (seen, lacking) in version.routes.keys.by_key(version.layout.context).items():
                keys.add_metric([name, key], seen)
                unjoined.add_metric([name, key], lacking)
            counts = version.routes.counters.copy()
            number.add_metric([name], version.number)
            age.add_metric([name], time.time() - version.manifest.time)
            share.add_metric([name], counts[:, 1].sum() / max(counts[:, 0].sum(), 1))
            for feature, (seen, rowless) in zip(
                version.routes.counted, counts.tolist(), strict=True
            ):
                ids.add_metric([name, feature], seen)
                unknown.add_metric([name, feature], rowless)
        yield from (number, age, share, ids, unknown, keys, unjoined)
