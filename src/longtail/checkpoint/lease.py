"""A lock on a file system that has none: a file that its holder keeps renewing."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from longtail.errors import StateError

SECONDS = 60.0  # How long a dead writer on another machine keeps others out.


@contextmanager
def lease(system: Any, path: str, where: str) -> Iterator["Lease"]:
    """Holds the lease at `path` of an fsspec file system, or raises if another writer does."""
    mine = Lease(system, path)
    if not mine.take():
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


class Lease:
    def __init__(self, system: Any, path: str) -> None:
        self._system, self._path, self._token = system, path, uuid.uuid4().hex
        self._renewing = threading.Lock()  # Where a put is not atomic, a reader would see half.

    def take(self) -> bool:
        if (holder := self._holder()) is not None:
            if _is_alive(holder):
                return False
            with suppress(FileNotFoundError):
                self._system.rm_file(self._path)
        try:
            self._system.pipe_file(self._path, self._claim(), mode="create")
        except FileExistsError:
            return False
        return self._is_mine()  # Not every store can refuse to overwrite.

    def renew(self) -> bool:
        """Whether it is still this writer's. If so, it has most of its time ahead."""
        with self._renewing:
            holder = self._holder() or {}
            if holder.get("token") != self._token:
                return False
            if holder["until"] - time.time() < SECONDS * 0.9:
                self._system.pipe_file(self._path, self._claim())
            return True

    def renew_until(self, done: threading.Event) -> None:
        while not done.wait(SECONDS / 6):
            with suppress(OSError):  # The next turn tries again.
                self.renew()

    def give_up(self) -> None:
        with suppress(OSError):  # It ends by itself.
            if self._is_mine():
                self._system.rm_file(self._path)

    def _claim(self) -> bytes:
        claim = {"host": socket.gethostname(), "pid": os.getpid(), "until": time.time() + SECONDS}
        return json.dumps(claim | {"token": self._token}).encode()

    def _holder(self) -> dict[str, Any] | None:
        self._system.invalidate_cache(self._path)
        try:
            return dict(json.loads(self._system.cat_file(self._path)))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return {}

    def _is_mine(self) -> bool:
        return (self._holder() or {}).get("token") == self._token


def _is_alive(holder: dict[str, Any]) -> bool:
    if holder.get("until", 0) < time.time():
        return False
    if holder["host"] == socket.gethostname():
        try:
            os.kill(holder["pid"], 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return True
