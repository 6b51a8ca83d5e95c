"""What the server does, whichever protocol asks."""

import asyncio
import hmac
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import longtail
from longtail.errors import InvalidValueError
from longtail.serving.feeding import Columns
from longtail.serving.follower import Follower
from longtail.serving.refusals import Refusal, RefusedError, log, refusal_for, shown
from longtail.serving.server.budget import RequestBudget, check_cells
from longtail.serving.server.metrics import Metrics
from longtail.serving.server.options import NamedBundle, ServerOptions
from longtail.serving.server.watcher import wait_until_published, watch, why_unpublished
from longtail.serving.server.workers import Prepare, Scores, Workers
from longtail.serving.version import Job, Version
from longtail.urls import redacted
from longtail.wording import suggest

SERVER = {"name": "longtail", "version": longtail.__version__, "extensions": ["binary_tensor_data"]}
_POSITIONS_A_ROW = 100  # Or else one long shared history could take gigabytes.


class Query(NamedTuple):
    """A parsed request. `given` names all its columns. They tell the rows, if `rows` is None."""

    columns: Columns
    given: Collection[str]
    outputs: Sequence[str]
    rows: int | None = None


class Service:
    """Holds the models and the workers. It refuses requests until `load` has returned."""

    def __init__(self, bundles: Sequence[NamedBundle], options: ServerOptions) -> None:
        name, count = Counter(served.name for served in bundles).most_common(1)[0]
        if count > 1:
            raise InvalidValueError(
                f"{count} bundles are named {name!r}; name each one, as in a=BUNDLE b=OTHER"
            )
        self.options, self.default_model = options, bundles[0].name
        self.budget = RequestBudget(options.inflight_bytes)
        self._loaded = self.stopping = False
        self._bundles = {served.name: served for served in bundles}
        self._followers: dict[str, Follower] = {}
        self.metrics = Metrics(self._followers, lambda: self._workers.waiting())
        self._workers: Workers = Workers(
            options.workers, options.batch_rows, self.metrics.batches.observe
        )
        self._closing = threading.Event()
        self._watchers: list[threading.Thread] = []

    @property
    def ready(self) -> bool:
        if self.stopping or not self._loaded:
            return False
        return not any(follower.current.view.failed for follower in self._followers.values())

    def load(self) -> None:
        """Waits for every bundle, loads it, warms it up and starts to watch it."""
        for served in self._bundles.values():  # So that no mistyped path hides behind a wait.
            why_unpublished(served.path, self.options.wait)
        for name, served in self._bundles.items():
            self.metrics.start(name)
            wait_until_published(name, served.path, self.options.wait)
            refused = partial(self._refused, name)
            follower = Follower(
                served.path, version=served.version, storage=self.options.storage, refused=refused
            )
            follower.current.warm_up(min(self.options.max_rows, 256))
            self._followers[name] = follower
            pinned = ", pinned" if served.version else ""
            where = redacted(str(served.path))
            log.info("%s: version %d of %r%s", name, follower.current.number, where, pinned)
            arguments = (name, follower, self._closing)
            self._watchers.append(threading.Thread(target=watch, args=arguments, daemon=True))
            self._watchers[-1].start()
        self._loaded = True

    def close(self) -> None:
        self._closing.set()
        self._workers.close()
        self.metrics.close()
        for watcher in self._watchers:
            watcher.join()
        for follower in self._followers.values():
            follower.close()

    def authorize(self, header: bytes) -> None:
        """`header` is the value of `authorization`, or empty."""
        if token := self.options.token:
            scheme, _, given = header.partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given, token.encode()):
                raise RefusedError(
                    401, "this server needs the header `authorization: Bearer TOKEN`"
                )

    def serving(self, name: str, version: str) -> Version:
        """Raises unless that model is loaded at that version, or at any if it is empty."""
        current = self._follower(name).current
        _check_version(name, version, current)
        return current

    def check_ready(self, name: str, version: str) -> None:
        """Raises unless that model is loaded at that version, and can read its rows."""
        if self.serving(name, version).view.failed:
            raise RefusedError(503, f"the model {name!r} has lost its rows; try again shortly")

    def admit(self, name: str) -> Follower:
        """Raises unless a request for this model could be queued now."""
        follower = self._follower(name)
        if self._workers.waiting() >= self.options.max_queue:
            raise RefusedError(
                503, f"the queue is full at {self.options.max_queue:,} requests; try again shortly"
            )
        return follower

    async def score(
        self,
        name: str,
        version: str,
        parse: Callable[[Version], Query],
        cost: int,
        protocol: str,
        since: float,
    ) -> Scores:
        """Queues a request, and returns its scores.

        Args:
            version: Empty for whichever is being served.
            parse: Runs on a worker.
            cost: The bytes that `parse` may take, or 0 if they are too few to count.
        """
        scores = await self.run(name, partial(self._prepare, name, version, parse, cost), cost)
        self.metrics.answered(name, protocol, scores, time.perf_counter() - since)
        return scores

    async def run(self, name: str, prepare: Prepare, cost: int) -> Scores:
        """Queues work for a model's workers, once there is memory for its `cost`."""
        if not cost:
            return await self._workers.submit(self.admit(name), prepare)
        async with self.budget.parsing(cost):
            future = self._workers.submit(self.admit(name), prepare)
            try:
                return await asyncio.shield(future)
            finally:  # If the client has left, a worker still has the memory.
                await asyncio.gather(future, return_exceptions=True)

    def failure(self, name: str, protocol: str, error: Exception) -> Refusal:
        """Counts a request for scores that failed."""
        refusal = refusal_for(error)
        self.metrics.failed(name if name in self._bundles else "", protocol, refusal.status)
        return refusal

    def _follower(self, name: str) -> Follower:
        if name not in self._bundles:
            hint = suggest(name[:100], self._bundles)
            raise RefusedError(404, f"there is no model {shown(name)}; {hint}")
        if name not in self._followers:
            raise RefusedError(503, f"the model {name!r} is still loading; try again shortly")
        return self._followers[name]

    def _prepare(
        self, name: str, wanted: str, parse: Callable[[Version], Query], cost: int, version: Version
    ) -> Job:
        _check_version(name, wanted, version)
        query = parse(version)
        if not version.routes.columns.issuperset(query.given):
            self._check_others(query.given, version)
        if cost:
            check_cells(version.layout.spec, query.columns)
        outputs, most = list(dict.fromkeys(query.outputs)), self.options.max_rows * _POSITIONS_A_ROW
        job = version.prepare(query.columns, outputs, max_positions=most)
        self.metrics.asked(name, version, job, query.columns)
        return job._replace(rows=query.rows) if query.rows and query.rows != job.rows else job

    def _check_others(self, given: Collection[str], version: Version) -> None:
        """One request suits all the models of an A/B test. A column that none knows is wrong."""
        unknown = set(given) - self.options.ignore
        for model in (version, *(follower.current for follower in list(self._followers.values()))):
            unknown = unknown.difference(model.routes.columns, model.layout.ignored)
        if unknown:
            column, columns = min(unknown), version.routes.required.columns
            lacking = [name for name in columns if name not in given]
            hint = suggest(column[:100], lacking or columns)
            raise InvalidValueError(f"the model has no column {shown(column)}; {hint}")

    def _refused(self, name: str, version: int, reason: str) -> None:
        self.metrics.refused(name).inc()
        log.error("%s: version %d is refused: %r", name, version, reason)


def _check_version(name: str, wanted: str, version: Version) -> None:
    if wanted and wanted != str(version.number):
        raise RefusedError(404, f"{name!r} is at version {version.number}, not {shown(wanted)}")
