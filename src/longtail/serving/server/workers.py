"""The threads that score. Requests that wait anyway run together; none waits for company."""

import asyncio
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from longtail.errors import LongtailError
from longtail.serving.feeding import Tensors
from longtail.serving.follower import Follower
from longtail.serving.server.team import Total
from longtail.serving.version import Job, Version


class Scores(NamedTuple):
    version: int
    rows: int
    outputs: Tensors


Prepare = Callable[[Version], Job | Scores]
"""Gives a job that is still to run on the dense network, or the finished answer."""


@dataclass(slots=True)
class _Task:
    follower: Follower
    prepare: Prepare
    future: "asyncio.Future[Scores]"
    outcome: Scores | Exception | None = None


class Workers:
    """They share each version's rows and weights.

    Args:
        batch_rows: A worker takes more requests until it has this many rows.
        queued: Where it counts the requests that wait, beside the other processes'.
        ran: Told how many requests were in each run of the dense network.
    """

    def __init__(
        self, count: int, batch_rows: int, queued: Total, ran: Callable[[int], None]
    ) -> None:
        self._batch_rows, self._queued, self._ran = batch_rows, queued, ran
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, name="longtail-worker", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def waiting(self) -> int:
        return self._tasks.qsize()

    def queued(self) -> int:
        """Counts the requests that wait in all processes, and tells the others of those here."""
        return self._queued.set(self._tasks.qsize())

    def submit(self, follower: Follower, prepare: Prepare) -> "asyncio.Future[Scores]":
        """`prepare` runs on a worker, with the version that will score the request."""
        future = asyncio.get_running_loop().create_future()
        self._tasks.put(_Task(follower, prepare, future))
        self.queued()
        return future

    def close(self) -> None:
        """Finishes what is waiting."""
        self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            task.future.get_loop().call_soon_threadsafe(self._deliver, self._score(task))
            del task  # Or an idle worker would keep its last body.
        self._tasks.put(None)  # For the next worker.

    def _score(self, first: _Task) -> list[_Task]:
        tasks: list[_Task] = []
        pins: list[tuple[Follower, Version]] = []
        batches: dict[Version, list[tuple[_Task, Job]]] = defaultdict(list)
        rows = 0
        task: _Task | None = first
        while task is not None:
            tasks.append(task)
            try:
                if not task.future.cancelled():
                    pins.append((task.follower, version := task.follower.pin()))
                    if isinstance(job := task.prepare(version), Scores):
                        task.outcome = job
                    else:
                        batches[version].append((task, job))
                    rows += job.rows
            except Exception as error:
                task.outcome = _without_frames(error)
            task = self._next() if max(rows, len(tasks)) < self._batch_rows else None
        for version, batch in batches.items():
            self._run(version, batch)
        for follower, version in pins:
            follower.unpin(version)
        return tasks

    def _deliver(self, tasks: Sequence[_Task]) -> None:
        self.queued()
        for task in tasks:
            if task.future.cancelled():
                continue
            if isinstance(task.outcome, Exception):
                task.future.set_exception(task.outcome)
            elif task.outcome is not None:
                task.future.set_result(task.outcome)

    def _next(self) -> _Task | None:
        try:
            task = self._tasks.get_nowait()
        except queue.Empty:
            return None
        if task is None:
            self._tasks.put(None)
        return task

    def _run(self, version: Version, batch: Sequence[tuple[_Task, Job]]) -> None:
        try:
            version.run([job for _, job in batch])
            for task, job in batch:
                task.outcome = Scores(version.number, job.rows, version.results(job))
            self._ran(len(batch))
        except Exception as error:
            if len(batch) == 1:
                batch[0][0].outcome = _without_frames(error)
                return
            for one in batch:  # Only the request that is at fault may fail.
                self._run(version, [one])


def _without_frames(error: Exception) -> Exception:
    """Drops a refusal's traceback, whose frames hold all that the request was parsed into."""
    if isinstance(error, LongtailError):
        error.__traceback__ = error.__context__ = error.__cause__ = None
    return error
