"""The threads that score. Requests that wait anyway run together; none waits for company."""

import asyncio
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from longtail.cpus import cores
from longtail.errors import LongtailError
from longtail.serving.feeding import Tensors
from longtail.serving.follower import Follower
from longtail.serving.server.options import ServerOptions
from longtail.serving.server.team import Total
from longtail.serving.version import Job, Version

_MOST_THREADS = 8  # More would only queue for Python's lock.
_TURN_SECONDS = 0.002  # That the loop may spend on scoring before it looks at its sockets.
_KEPT = 0.9  # Of the slowest request's time, after each run.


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

    To wake a thread and be woken by it takes as long as a small request. So unless their number
    was chosen, or the rows may have to be waited for, the loop scores what is quick itself.

    Args:
        queued: Where it counts the requests that wait, beside the other processes'.
        ran: Told how many requests were in each run of the dense network.
    """

    def __init__(self, options: ServerOptions, queued: Total, ran: Callable[[int], None]) -> None:
        self._batch_rows, self._queued, self._ran = options.batch_rows, queued, ran
        self._loop_scores = options.workers is None and options.storage is None
        self._seconds = _TURN_SECONDS  # The most that a request has taken lately.
        self._spent = 0.0  # On scoring, in this turn of the loop.
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, name="longtail-worker", daemon=True)
            for _ in range(options.workers or min(cores(), _MOST_THREADS))
        ]
        for thread in self._threads:
            thread.start()

    def waiting(self) -> int:
        return self._tasks.qsize()

    def queued(self) -> int:
        """Counts the requests that wait in all processes, and tells the others of those here."""
        return self._queued.set(self.waiting())

    def submit(self, follower: Follower, prepare: Prepare) -> "asyncio.Future[Scores]":
        """`prepare` runs on a worker, with the version that will score the request."""
        future = asyncio.get_running_loop().create_future()
        self._tasks.put(_Task(follower, prepare, future))
        self.queued()
        return future

    def score_if_quick(self, follower: Follower, prepare: Prepare) -> Scores | None:
        """Scores a request on the loop, unless others wait or this turn would take too long."""
        if not self._loop_scores or self._spent + self._seconds >= _TURN_SECONDS or self.waiting():
            return None
        if not self._spent:
            asyncio.get_running_loop().call_soon(setattr, self, "_spent", 0.0)
        started, version = time.perf_counter(), follower.pin()  # A thread's own clock is slow.
        try:
            if isinstance(job := prepare(version), Scores):
                return job
            return self._results(version, [job])[0]
        finally:
            follower.unpin(version)
            self._spent += (seconds := time.perf_counter() - started)
            self._note(seconds)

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
        rows, started = 0, time.thread_time()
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
        self._note((time.thread_time() - started) / len(tasks))
        return tasks

    def _note(self, seconds: float) -> None:
        self._seconds = max(seconds, _KEPT * self._seconds)

    def _next(self) -> _Task | None:
        try:
            task = self._tasks.get_nowait()
        except queue.Empty:
            return None
        if task is None:
            self._tasks.put(None)
        return task

    def _deliver(self, tasks: Sequence[_Task]) -> None:
        self.queued()
        for task in tasks:
            if task.future.cancelled():
                continue
            if isinstance(task.outcome, Exception):
                task.future.set_exception(task.outcome)
            elif task.outcome is not None:
                task.future.set_result(task.outcome)

    def _results(self, version: Version, jobs: Sequence[Job]) -> list[Scores]:
        version.run(jobs)
        results = [Scores(version.number, job.rows, version.results(job)) for job in jobs]
        self._ran(len(jobs))
        return results

    def _run(self, version: Version, batch: Sequence[tuple[_Task, Job]]) -> None:
        try:
            results = self._results(version, [job for _, job in batch])
            for (task, _), scores in zip(batch, results, strict=True):
                task.outcome = scores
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
