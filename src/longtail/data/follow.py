"""A folder that grows, as a feed: new files, and new lines at the end of plain text files."""

import contextlib
import dataclasses
import math
import os
import time
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

from longtail import files
from longtail.data.chunk import Chunk
from longtail.data.endless import POLL_SECONDS
from longtail.data.growing import GrowingFile, Mark, Status, UnfinishedError
from longtail.data.places import data_files
from longtail.data.reading import Reading
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.urls import redacted

STALL_SECONDS = 10.0  # After which a file that stays unfinished is worth a warning.

_SCANNING_SHARE = 0.2  # Of an idle trainer's time, however many files there are.
_MOST_OPEN = 64


class FolderFeed:
    """Looks for changes whenever it has read all that it knew of, and takes them in name order."""

    def __init__(self, folder: str, reading: Reading) -> None:
        system, inner = files.locate(folder)
        if not system and not os.path.isdir(inner):
            raise InvalidValueError(f"{folder} is not a folder; --follow takes the one that grows")
        self._folder, self._reading = folder, reading
        self._marks: dict[str, Mark] = {}
        self._open: dict[str, GrowingFile] = {}  # The most recently read last.
        self._queue: deque[tuple[str, Status]] = deque()
        self._stalled: dict[str, tuple[float, str]] = {}  # Since when, and why.
        self._next_scan, self._dry, self._drained = 0.0, True, False

    def __str__(self) -> str:
        return self._folder

    def take(self, rows: int, columns: Sequence[str] | None) -> Chunk | None:
        if self._dry:
            time.sleep(min(max(self._next_scan - time.monotonic(), 0), POLL_SECONDS))
            if time.monotonic() >= self._next_scan:
                self._scan()
        while self._queue:
            if (chunk := self._read(*self._queue[0], rows, columns)) is not None:
                self._dry = self._drained = False
                return chunk
            self._queue.popleft()
        self._dry = True
        return None

    def drained(self) -> bool:
        return self._drained

    def position(self) -> Any:
        return {redacted(path): dataclasses.astuple(mark) for path, mark in self._marks.items()}

    def seek(self, position: Any) -> None:
        self._close(*self._open)
        urls = {redacted(url): url for url in self._statuses()} if "://" in self._folder else {}
        self._marks = {urls.get(redacted(at), at): Mark(*mark) for at, mark in position.items()}
        for mark in self._marks.values():
            mark.seen = mark.seen and Status(*mark.seen)
            mark.settled &= not mark.held_back  # So that it is warned of again.
        self._queue.clear()
        self._next_scan, self._dry, self._drained = 0.0, True, False

    def skip_to_the_end(self) -> None:
        for path, status in self._statuses().items():
            self._marks[path] = GrowingFile.mark_at_the_end(path, status)

    def saved(self) -> None:
        pass

    def close(self) -> None:
        self._close(*self._open)
        self._warn_of_stalls(before=time.monotonic())

    def _close(self, *paths: str) -> None:
        for path in self._open.keys() & paths:
            self._open.pop(path).close()

    def _read(
        self, path: str, status: Status, rows: int, columns: Sequence[str] | None
    ) -> Chunk | None:
        if status.inode and (_status(path) or status._replace(inode=0)).inode != status.inode:
            self._close(path)  # It has been moved. The next scan finds out where to.
            return None
        mark = self._marks.setdefault(path, Mark())
        file = self._open.pop(path, None) or GrowingFile(path, self._folder, mark, self._reading)
        self._open[path] = file
        if len(self._open) > _MOST_OPEN:
            self._close(next(iter(self._open)))
        try:
            chunk = file.take(status, rows, columns)
            self._stalled.pop(path, None)
            return chunk
        except UnfinishedError as error:
            self._stalled[path] = self._stalled.get(path, (time.monotonic(),))[0], str(error)
        except OSError:
            if _status(path):  # Otherwise it has just been moved or deleted.
                raise
        return None

    def _scan(self) -> None:
        start = time.monotonic()
        if (statuses := self._statuses()) or not self._marks:  # Empty, it may only be unmounted.
            self._follow_names(statuses)
        for path, status in statuses.items():
            mark = self._marks.get(path)
            if not (mark and mark.settled and mark.seen == status):
                self._queue.append((path, status))
        now, self._drained = time.monotonic(), not self._queue
        self._next_scan = now + max((now - start) / _SCANNING_SHARE, POLL_SECONDS)
        self._stalled = {path: each for path, each in self._stalled.items() if path in statuses}
        self._warn_of_stalls(before=now - STALL_SECONDS)

    def _warn_of_stalls(self, before: float) -> None:
        """Once for each, until it gives rows again."""
        for path, (since, why) in self._stalled.items():
            if since <= before:
                self._stalled[path] = math.inf, why
                warnings.warn(
                    f"{why}; it is left for its writer to finish", LongtailWarning, stacklevel=2
                )

    def _statuses(self) -> dict[str, Status]:
        with files.reporting("list", self._folder):
            try:
                found = {path: _status(path) for path in data_files(self._folder)}
            except FileNotFoundError as error:
                if error.filename == self._folder:
                    raise
                return self._statuses()  # A folder within it went while it was listed.
        return {path: status for path, status in found.items() if status}

    def _follow_names(self, statuses: dict[str, Status]) -> None:
        """Moves the marks of renamed files, as in log rotation, and drops those of deleted ones."""
        homes = {status.inode: path for path, status in statuses.items() if status.inode}
        moved: dict[str, Mark] = {}
        for path, mark in list(self._marks.items()):
            home = homes.get(mark.seen.inode, path) if mark.seen else path
            renamed = home != path and mark.seen and statuses[home].may_continue(mark.seen)
            if renamed or path not in statuses:
                del self._marks[path]
                moved |= {home: mark} if renamed else {}
                self._close(path, home)
                if not renamed and mark.seen and not mark.settled:
                    message = f"{path} was removed before it had been read to its end"
                    warnings.warn(message, LongtailWarning, stacklevel=2)
        self._marks |= moved


def _status(path: str) -> Status | None:
    system, inner = files.locate(path)
    with contextlib.suppress(FileNotFoundError):
        if system:
            info = system.info(inner)
            stamps = ("ETag", "etag", "generation", "mtime", "LastModified", "created")
            return Status(info["size"], str(next((info[k] for k in stamps if k in info), "")), 0)
        status = os.stat(inner)
        return Status(status.st_size, str(status.st_mtime_ns), status.st_ino)
    return None
