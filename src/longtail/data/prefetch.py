"""Work that runs on background threads, through bounded buffers, with its order unchanged.

An error is raised in the caller, after the items that came before it. Closing the generator stops
the threads and waits for them.
"""

import atexit
import collections
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from longtail.cpus import cores

T = TypeVar("T")

_MOST_THREADS = 8
_END = object()
_running: set["_Producer"] = set()


def ahead(items: Iterable[T], depth: int) -> Generator[T]:
    """Yields the items, which another thread draws up to `depth` before they are asked for."""
    if depth == 0:
        yield from items
        return
    producer = _Producer(items, depth)
    try:
        while (item := producer.get()) is not _END:
            yield item
    finally:
        producer.stop()


def in_parallel(jobs: Iterable[Callable[[], T]], threads: int | None = None) -> Generator[T]:
    """Yields each job's result. The jobs are drawn on another thread, and run on a few more."""
    threads = threads or min(cores(), _MOST_THREADS)
    with ThreadPoolExecutor(threads, "longtail-parse") as pool:
        yield from _results(ahead(_submitted(pool, jobs), 2 * threads))


def _submitted(pool: ThreadPoolExecutor, jobs: Iterable[Callable[[], T]]) -> Generator[Future[T]]:
    try:
        for job in jobs:
            yield pool.submit(job)
    finally:
        _close(jobs)


def _results(futures: Generator[Future[T]]) -> Generator[T]:
    try:
        for future in futures:
            yield future.result()
    finally:
        futures.close()


def _close(items: object) -> None:
    if isinstance(items, collections.abc.Generator):
        items.close()


class _Producer:
    def __init__(self, items: Iterable[Any], depth: int) -> None:
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopping = False
        for _ in range(depth):
            self._room.put(None)
        self._thread = threading.Thread(None, self._run, "longtail-read", [items], daemon=True)
        _running.add(self)
        self._thread.start()

    def get(self) -> Any:
        item, error = self._ready.get()
        if error:
            raise error
        self._room.put(None)
        return item

    def stop(self) -> None:
        self._stopping = True
        self._room.put(None)
        if self._thread is not threading.current_thread():  # The collector may run on any thread.
            self._thread.join()
        _running.discard(self)

    def _run(self, items: Iterable[Any]) -> None:
        try:
            iterator = iter(items)
            while self._room.get() is None and not self._stopping:
                self._ready.put((item := next(iterator, _END), None))
                if item is _END:
                    return
            _close(iterator)
            self._ready.put((_END, None))
        except BaseException as error:
            self._ready.put((None, error))


@atexit.register
def _stop_all() -> None:
    # A thread that is inside the core when Python shuts down would abort the process.
    for producer in list(_running):
        producer.stop()
