"""Keeps writers out of tables for longer than one call into the core, as a save must."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class WriteLock:
    """Held by whoever changes a table or copies it whole. Lookups never wait for it."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        _ALL.add(self)


_ALL: weakref.WeakSet[WriteLock] = weakref.WeakSet()


@contextmanager
def holding(locks: Iterable[WriteLock]) -> Iterator[None]:
    """Takes the locks in one global order, so that overlapping sets cannot deadlock."""
    held = []
    try:
        for lock in sorted(locks, key=id):
            lock.mutex.acquire()
            held.append(lock.mutex)
        yield
    finally:
        for mutex in held:
            mutex.release()


def _reset_in_child() -> None:
    for lock in _ALL:  # The threads that held them do not exist here.
        lock.mutex = threading.RLock()


os.register_at_fork(after_in_child=_reset_in_child)
