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
def lease(system: Any, path: str, where: str) -> Iterator[None]:
    """Holds the lease at `path` of an fsspec file system, or raises if another writer does."""
    mine = _Lease(system, path)
    if not mine.take():
        raise StateError(
            f"another writer is saving to {where}; give each its own directory. If it has died, "
            f"its claim ends within {SECONDS:.0f} seconds"
        )
    done = threading.Event()
    renewer = threading.Thread(target=mine.renew_until, args=[done], daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        mine.give_up()


class _Lease:
    def __init__(self, system: Any, path: str) -> None:
        self._system, self._path, self._token = system, path, uuid.uuid4().hex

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

    def renew_until(self, done: threading.Event) -> None:
        while not done.wait(SECONDS / 6):
            with suppress(OSError):  # The next turn tries again.
                if self._is_mine():
                    self._system.pipe_file(self._path, self._claim())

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
