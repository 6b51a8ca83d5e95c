"""What the server does, whichever protocol asks."""

import asyncio
import hmac
import socket
import threading
import time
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
from longtail.serving.server.replicas import Leader, Line, replicate
from longtail.serving.server.team import Handler, Team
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

    def __init__(self, bundles: Sequence[NamedBundle], options: ServerOptions, team: Team) -> None:
        self.options, self.default_model, self._team = options, bundles[0].name, team
        self.budget, self.stopping = RequestBudget(options.inflight_bytes, team), team.stopping
        self._bundles = {served.name: served for served in bundles}
        self._followers: dict[str, Follower] = {}
        self.metrics = Metrics(
            self._bundles, self._followers, team, lambda: self._workers.waiting()
        )
        self._workers: Workers = Workers(options, team.queued, self.metrics.batches.observe)
        self._closing = threading.Event()
        self._watchers: list[threading.Thread] = []
        self._lines: list[Line] = []

    @property
    def ready(self) -> bool:
        if self.stopping or not self._team.loaded:
            return False
        return not any(follower.current.view.failed for follower in self._followers.values())

    def load(self) -> None:
        """In the leader, waits for every bundle, loads it, warms it up and starts to watch it."""
        for served in self._bundles.values():  # So that no mistyped path hides behind a wait.
            why_unpublished(served.path, self.options.wait)
        for number, (name, served) in enumerate(self._bundles.items()):
            wait_until_published(name, served.path, self.options.wait)
            lines = [Line(self._team.call(rank, f"model {number}")) for rank in self._team.others]
            self._lines += lines
            turn, refused = self._team.turns[number], partial(self._refused, name)
            make = partial(Leader, turn=turn, lines=lines) if lines else Follower
            follower = make(
                served.path, version=served.version, storage=self.options.storage, refused=refused
            )
            self._add(name, follower)
            pinned = ", pinned" if served.version else ""
            where = redacted(str(served.path))
            log.info("%s: version %d of %r%s", name, follower.current.number, where, pinned)
            self._start(watch, name, follower, self._closing)
        self._team.loaded.set()

    def handlers(self) -> dict[str, Handler]:
        """What answers the other processes, by subject."""
        models = {f"model {n}": partial(self._replicate, n) for n in range(len(self._bundles))}
        return {"metrics": self.metrics.report, **models}

    def close(self) -> None:
        self._closing.set()
        self._workers.close()
        self.metrics.close()
        for watcher in self._watchers:
            watcher.join()
        for line in self._lines:
            line.close()
        self._team.wait()  # The others read these rows.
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
        if self._workers.queued() >= self.options.max_queue:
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
            follower, workers = self.admit(name), self._workers
            scores = workers.score_if_quick(follower, prepare)
            return scores or await workers.submit(follower, prepare)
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

    def _replicate(self, number: int, leader: socket.socket) -> None:
        name, served = list(self._bundles.items())[number]
        loaded = partial(self._add, name)
        self._start(replicate, served.path, self._team.turns[number], Line(leader), loaded)

    def _add(self, name: str, follower: Follower) -> None:
        follower.current.warm_up(min(self.options.max_rows, 256))
        self._followers[name] = follower

    def _start(self, watcher: Callable[..., None], *arguments: object) -> None:
        self._watchers.append(threading.Thread(target=watcher, args=arguments, daemon=True))
        self._watchers[-1].start()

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
