"""What a server tells Prometheus. No label is ever a client's text."""

import asyncio
import json
import math
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from longtail.serving.feeding import Columns
from longtail.serving.follower import Follower
from longtail.serving.refusals import RefusedError, log
from longtail.serving.routes import Routes
from longtail.serving.server.team import Team
from longtail.serving.server.traffic import Traffic
from longtail.serving.server.workers import Scores
from longtail.serving.version import Job, Version

_SECONDS = (0.00025, 0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)
_TICK = 0.1  # Seconds.
_SHARE = 0.005  # Of the time, at most this much goes on reading the requests of all the models.
_REPORT_SECONDS = 5

_Watched = tuple[str, Routes, Traffic]


class Metrics:
    """Each process counts its own requests. The one that is scraped adds the others' reports."""

    def __init__(
        self,
        models: Collection[str],
        followers: Mapping[str, Follower],
        team: Team,
        waiting: Callable[[], int],
    ) -> None:
        self._registry = registry = CollectorRegistry()
        self._followers, self._team, self._closing = followers, team, threading.Event()
        self._traffic = {model: Traffic() for model in models}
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
        for model in models:  # Counters must be seen at zero, or their first rise is missed.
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

    async def text(self) -> bytes:
        """Gives the whole server's metrics, or raises: a part would look like a restart."""
        try:
            async with asyncio.timeout(_REPORT_SECONDS):
                reports = await asyncio.gather(*map(self._ask, self._team.others))
        except (OSError, ValueError):
            raise RefusedError(503, "one of the server's processes does not answer") from None
        models = self._digested()
        families = {family.name: family for family in self._counts(models)}
        for report in reports:
            for name, samples in report["samples"].items():
                _add(families[name], samples)
        gauges = [*_versions(self._followers, families), *_drift(models, reports)]
        return generate_latest(_Collected([*families.values(), *gauges]))

    def report(self, asker: socket.socket) -> None:
        """Sends another process all that this one has counted."""
        models = self._digested()
        samples = {one.name: [each[:3] for each in one.samples] for one in self._counts(models)}
        recent = {model: traffic.counts() for model, _, traffic in models}
        text = json.dumps({"samples": samples, "recent": recent}).encode()
        asyncio.get_running_loop().run_in_executor(None, _send, asker, text)

    async def _ask(self, rank: int) -> Any:
        reader, writer = await asyncio.open_connection(sock=self._team.call(rank, "metrics"))
        try:
            return json.loads(await reader.read())
        finally:
            writer.close()

    def _counts(self, models: list[_Watched]) -> list[Metric]:
        """The metrics that add up over processes."""
        return [
            *_process(self._team.rank),
            *self._registry.collect(),
            *_ids(models),
            _outputs(models),
        ]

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


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _send(peer: socket.socket, text: bytes) -> None:
    with peer, suppress(OSError):
        peer.settimeout(_REPORT_SECONDS)
        peer.sendall(text)


def _add(family: Metric, samples: Iterable[tuple[str, dict[str, str], float]]) -> None:
    """Adds another process's samples. Of two times of creation, the first stays."""
    places = {(one.name, *one.labels.values()): n for n, one in enumerate(family.samples)}
    for name, labels, value in samples:
        if (place := places.get((name, *labels.values()))) is None:
            family.add_sample(name, labels, value)
        else:
            own = family.samples[place]
            first = name.endswith(("_created", "_start_time_seconds"))
            value = min(own.value, value) if first else own.value + value
            family.samples[place] = own._replace(value=value)


def _process(rank: int) -> Iterable[Metric]:
    """Only the leader's resident memory has the rows and the libraries, which all share."""
    families = list(ProcessCollector(registry=None).collect())
    for family in families if rank else ():
        if family.name == "process_resident_memory_bytes":
            status = Path("/proc/self/status").read_text()
            own = 1024 * int(status.partition("RssAnon:")[2].split()[0])
            family.samples[0] = family.samples[0]._replace(value=own)
    return families


def _gauge(name: str, meaning: str, labels: Sequence[str] = ("model",)) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"longtail_{name}", meaning, labels=labels)


def _ids(models: list[_Watched]) -> list[Metric]:
    """These counts start again when a full version is loaded."""

    def counter(name: str, meaning: str) -> CounterMetricFamily:
        return CounterMetricFamily(f"longtail_{name}", meaning, labels=["model", "feature"])

    ids = counter("ids", "Ids that were looked up.")
    unknown = counter("unknown_ids", "Those of them that had no row.")
    keys = counter("join_keys", "Keys that were looked up in a side table.")
    unjoined = counter("unknown_join_keys", "Those of them that it lacks.")
    for model, routes, _ in models:
        for key, (seen, lacking) in routes.keys.by_key(routes.layout.context).items():
            keys.add_metric([model, key], seen)
            unjoined.add_metric([model, key], lacking)
        for feature, (seen, rowless) in zip(routes.counted, routes.counters.tolist(), strict=True):
            ids.add_metric([model, feature], seen)
            unknown.add_metric([model, feature], rowless)
    return [ids, unknown, keys, unjoined]


def _outputs(models: list[_Watched]) -> Metric:
    # The library's own family leaves out the sum and the count if a bound is negative.
    outputs = Metric("longtail_output", "What the model has answered.", "histogram")
    for model, routes, traffic in models:
        for output, buckets, total in traffic.distributions(routes.layout):
            labels = {"model": model, "output": output}
            for bound, count in buckets:
                bounded = labels | {"le": "+Inf" if bound == math.inf else str(bound)}
                outputs.add_sample("longtail_output_bucket", bounded, count)
            outputs.add_sample("longtail_output_count", labels, buckets[-1][1])
            outputs.add_sample("longtail_output_sum", labels, total)
    return outputs


def _versions(followers: Mapping[str, Follower], counts: Mapping[str, Metric]) -> list[Metric]:
    number = _gauge("model_version", "The version that is being served.")
    age = _gauge("model_age_seconds", "The time since that version was published.")
    share = _gauge("unknown_id_share", "Of the ids that were looked up, those with no row.")
    for model, follower in list(followers.items()):
        version = follower.current
        number.add_metric([model], version.number)
        age.add_metric([model], time.time() - version.manifest.time)
        ids, unknown = (
            sum(one.value for one in counts[name].samples if one.labels["model"] == model)
            for name in ("longtail_ids", "longtail_unknown_ids")
        )
        share.add_metric([model], unknown / max(ids, 1))
    return [number, age, share]


def _drift(models: list[_Watched], reports: list[Any]) -> list[Metric]:
    """How each feature's recent rows compare with training's."""
    gauge = partial(_gauge, labels=["model", "feature"])
    missing = gauge("missing_share", "Of the recent rows, those that lack the feature.")
    trained = gauge("training_missing_share", "Of the training rows, those that lacked it.")
    drift = gauge("drift", "How unlike training's its recent rows are, from 0 to 1.")
    for model, routes, traffic in models:
        for feature, summary in routes.layout.summaries.items():
            trained.add_metric([model, feature], summary.missing)
        others = [report["recent"][model] for report in reports if model in report["recent"]]
        for figures in traffic.figures(others):
            missing.add_metric([model, figures.feature], figures.missing)
            if figures.drift is not None:
                drift.add_metric([model, figures.feature], figures.drift)
    return [missing, trained, drift]
