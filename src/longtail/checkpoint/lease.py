"""A lock on a file system that has none: a file that its holder keeps renewing."""

import json
import os
import socket
import threading
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from longtail.errors import LongtailWarning, StateError
from longtail.stores import RemoteStore

SECONDS = 60.0  # How long a dead writer on another machine keeps others out.

_abandoned: set[str] = set()  # The tokens of this process's claims that an outage may have left.


@contextmanager
def lease(store: RemoteStore, path: str, where: str) -> Iterator["Lease"]:
    """Holds the lease at `path`, or raises if another writer does."""
    mine = Lease(store.hurried(), path)
    try:
        taken = store.retrying(mine.take)
    except BaseException:
        mine.give_up()
        raise
    if not taken:
        raise StateError(
            f"another writer is saving to {where}; give each its own directory. If it has died, "
            f"its claim ends within {SECONDS:.0f} seconds"
        )
    done = threading.Event()
    renewer = threading.Thread(target=mine.renew_until, args=[done], daemon=True)
    with suppress(RuntimeError):  # No thread can start at exit, but each write renews it too.
        renewer.start()
    try:
        yield mine
    finally:
        done.set()
        if renewer.is_alive():
            renewer.join()
        mine.give_up()


def outlast(store: RemoteStore, path: str, where: str) -> None:
    """Returns once the claim at `path` has ended, or has been renewed and so is a live writer's."""
    first = _holder(store, path)
    if not first or not _is_alive(first):
        return
    warnings.warn(
        f"{where} is claimed by a process on {first['host']}; if that has died, its claim ends in "
        f"{first['until'] - time.time():.0f} seconds, and this one goes on",
        LongtailWarning,
        stacklevel=2,
    )
    while _is_alive(first) and _holder(store, path) == first:
        time.sleep(SECONDS / 60)


class Lease:
    """One writer's claim on a lock file. Its calls never wait for the store, and can be retried."""

    def __init__(self, store: RemoteStore, path: str) -> None:
        self._store, self._path, self._token = store, path, uuid.uuid4().hex
        self._renewing = threading.Lock()  # Where a put is not atomic, a reader would see half.

    def take(self) -> bool:
        if (holder := _holder(self._store, self._path)) is not None:
            if holder.get("token") != self._token and _is_alive(holder):
                return False
            self._store.remove(self._path)
        with suppress(FileExistsError):  # It may be this claim, sent twice.
            self._store.write(self._path, self._claim(), mode="create")
        return self._is_mine()  # Not every store can refuse to overwrite.

    def renew(self) -> bool:
        """Extends the lease to most of its full time, or returns False if it is another's now."""
        with self._renewing:
            holder = _holder(self._store, self._path) or {}
            if holder.get("token") != self._token:
                return False
            if holder["until"] - time.time() < SECONDS * 0.9:
                self._store.write(self._path, self._claim())
            return True

    def renew_until(self, done: threading.Event) -> None:
        while not done.wait(SECONDS / 6):
            with suppress(OSError):  # The next turn tries again.
                self.renew()

    def give_up(self) -> None:
        try:
            if self._is_mine():
                self._store.remove(self._path)
        except OSError:  # For other processes, it ends by itself.
            _abandoned.add(self._token)

    def _claim(self) -> bytes:
        claim = {"host": socket.gethostname(), "pid": os.getpid(), "until": time.time() + SECONDS}
        return json.dumps(claim | {"token": self._token}).encode()

    def _is_mine(self) -> bool:
        return (_holder(self._store, self._path) or {}).get("token") == self._token


def _holder(store: RemoteStore, path: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(store.read(path)))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        return {}


def _is_alive(holder: dict[str, Any]) -> bool:
    if holder.get("until", 0) < time.time() or holder.get("token") in _abandoned:
        return False
    if holder["host"] == socket.gethostname():
        try:
            os.kill(holder["pid"], 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return True
