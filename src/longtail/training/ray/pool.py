"""Keeps the workers busy, within the staleness bound, and replaces those that die."""

import collections
import concurrent.futures
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from longtail.config.ray import RayOptions
from longtail.distributed.queue import WorkItem, WorkQueue
from longtail.distributed.servers.actors import Actor, LostError, ServerLostError, silence
from longtail.errors import StateError
from longtail.training.ray.actors import Report

_LONGEST_TASK = 16
_TASKS_PER_WORKER = 4  # That fit in the bound, so that one worker may lag without stalling others.
_POLL_SECONDS = 0.2  # So that a signal or a due checkpoint is seen.


class StepSink(Protocol):
    @property
    def step(self) -> int:
        """How many steps have been recorded."""

    def rate_factor(self, step: int) -> float: ...

    def record(self, worker: int, item: WorkItem, report: Report) -> None: ...

    def say(self, line: str) -> None: ...


@dataclass
class _Assignment:
    """A task on an `item`, or without one a worker's start.

    Attributes:
        overlap: the steps of all the tasks that have run during it, its own included.
    """

    future: concurrent.futures.Future[Any]
    deadline: float
    item: WorkItem | None = None
    steps: int = 0
    overlap: int = 0


class WorkerPool:
    """Hands tasks to the workers, within the staleness bound.

    Every update belongs to a task, and no task starts if it would make any overlap too long. So no
    step misses more updates than the bound, and none is ever thrown away for being late.
    """

    def __init__(
        self,
        options: RayOptions,
        queue: WorkQueue,
        workers: list[Actor],
        spawn: Callable[[int], Actor],
        sink: StepSink,
    ) -> None:
        """Takes over `workers`. One that dies is replaced in that list too."""
        self._options, self._queue, self._sink = options, queue, sink
        self._workers, self._spawn = workers, spawn
        self._room = options.most_missed + 1
        share = self._room // (_TASKS_PER_WORKER * options.workers)
        self._task_steps = min(max(share, 1), _LONGEST_TASK)
        self._calls: dict[int, _Assignment] = {}
        self._idle: list[int] = []  # The longest idle first.
        # By item, how far a dead worker may have pushed. The servers pass over those batches when
        # they come again, but a checkpoint would not remember to.
        self._owed: dict[tuple[int, int], int] = {}
        self._deaths: collections.Counter[Hashable] = collections.Counter()

    def start(self) -> None:
        """Waits until all the workers are ready."""
        for worker in range(len(self._workers)):
            self._attach(worker)
        while self._calls:
            self._collect()

    def work(self, goal: int) -> None:
        """Hands out steps up to number `goal`, and waits a moment for any worker to report."""
        for worker in list(self._idle):
            left = goal - self._sink.step - self._running
            self._offer(worker, -(-left // len(self._idle)))
        self._collect()

    def settle(self) -> None:
        """Waits until the servers hold just the steps that have been recorded."""
        while self._running or self._owed:
            for worker in list(self._idle) if self._owed else ():
                if item := self._queue.take(worker):
                    self._offer(worker, self._owed.get(_name(item), 0) - item.progress)
            self._collect()

    @property
    def _running(self) -> int:
        return sum(call.steps for call in self._calls.values())

    def _offer(self, worker: int, most: int) -> None:
        tasks = [call for call in self._calls.values() if call.item]
        room = self._room - max((call.overlap for call in tasks), default=0)
        steps = min(most, room, self._task_steps)
        if steps <= 0 or not (item := self._queue.take(worker)):
            return
        first = self._sink.step + self._running + 1
        rates = [self._sink.rate_factor(first + n) for n in range(steps)]
        future = self._workers[worker].call("train", item, first, rates)
        for call in tasks:
            call.overlap += steps
        self._calls[worker] = _Assignment(
            future, self._deadline(), item, steps, self._running + steps
        )
        self._idle.remove(worker)

    def _attach(self, worker: int) -> None:
        self._calls[worker] = _Assignment(self._workers[worker].call("attach"), self._deadline())

    def _deadline(self) -> float:
        # Longer than a worker waits for a server, so that the blame goes to the right one.
        return time.monotonic() + 2 * self._options.timeout

    def _collect(self) -> None:
        futures = [call.future for call in self._calls.values()]
        concurrent.futures.wait(futures, _POLL_SECONDS, concurrent.futures.FIRST_COMPLETED)
        for worker, call in list(self._calls.items()):
            if call.future.done():
                self._hear(worker, self._calls.pop(worker))
            elif time.monotonic() > call.deadline:
                cause = silence(self._workers[worker], 2 * self._options.timeout)
                self._replace(worker, self._calls.pop(worker), cause)

    def _hear(self, worker: int, call: _Assignment) -> None:
        error = call.future.exception()
        if isinstance(error, LostError) and not isinstance(error, ServerLostError):
            return self._replace(worker, call, str(error))
        result = call.future.result()
        self._idle.append(worker)
        if (item := call.item) is None:
            del self._deaths[worker]
            return self._sink.say(f"Worker {worker} is {result}")
        self._queue.advance(worker, len(result.steps))
        if result.finished:
            self._queue.done(worker)
        if result.finished or item.progress + len(result.steps) >= self._owed.get(_name(item), 0):
            self._owed.pop(_name(item), None)
        self._sink.record(worker, item, result)

    def _replace(self, worker: int, call: _Assignment, cause: str) -> None:
        self._workers[worker].stop()
        self._queue.release(worker)
        if item := call.item:
            self._owed[_name(item)] = max(
                item.progress + call.steps, self._owed.get(_name(item), 0)
            )
        self._deaths[task := (*_name(item), item.progress) if item else worker] += 1
        if self._deaths[task] > self._options.restarts:
            raise StateError(_giving_up(cause, item, self._deaths[task]))
        self._sink.say(f"{cause[0].upper()}{cause[1:]}; starting another in its place")
        self._workers[worker] = self._spawn(worker)
        self._attach(worker)


def _name(item: WorkItem) -> tuple[int, int]:
    return item.epoch, item.number


def _giving_up(cause: str, item: WorkItem | None, deaths: int) -> str:
    task = f"on the same batches of {item.pieces[0].path}" if item else "while starting"
    return (
        f"{cause} {task}" + (f", {deaths} times in a row" if deaths > 1 else "") + ". "
        "See that the cluster has CPUs and memory to spare, or raise ray.timeout if it is only "
        "slow; the same command then resumes the run"
    )
