"""A folder that grows, as a feed: new files, and new lines at the end of plain text files."""

import contextlib
import math
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa

from longtail import files
from longtail.data.chunk import Chunk
from longtail.data.formats.lakes import Lakes
from longtail.data.formats.options import Reading
from longtail.data.formats.places import Status, data_files, status_of
from longtail.data.formats.reader import Columns
from longtail.data.streams.digests import Digests, RowDigest
from longtail.data.streams.duplicates import Deduplicator, Work
from longtail.data.streams.growing import FileCursor, GrowingFile, UnfinishedError
from longtail.data.streams.stream import POLL_SECONDS
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.outages import StoreError
from longtail.urls import redacted

STALL_SECONDS = 10.0  # After which a file that stays unfinished is worth a warning.

_SCANNING_SHARE = 0.2  # Of an idle trainer's time, however many files there are.
_RETRY_SECONDS = 1.0
_MOST_OPEN = 64
_BACKLOG_BYTES = 1 << 30  # About the most that is read for a sample, or to hash old files.
_FEWEST_SAMPLED_FILES = 16
_REREAD_FILES = 2  # As a run resumes.
_BUSY = Chunk(pa.record_batch({}))


class FolderFeed:
    """Reads a folder's files in name order, and lists it again whenever it has caught up."""

    def __init__(
        self, folder: str, reading: Reading, say: Callable[[str], None] = lambda line: None
    ) -> None:
        store, inner = files.locate(folder)
        if not store and not os.path.isdir(inner):
            raise InvalidValueError(f"{folder} is not a folder; --follow takes the one that grows")
        Lakes().refuse_around(store, inner)
        self._folder, self.reading, self._say = folder, reading, say
        self._duplicates: Deduplicator | None = None
        self._optional: Collection[str] = ()
        self._work: Work | None = None  # To be done before the next row of the file in hand.
        self._tracing: Work = iter(())
        self._cut_short: dict[str, RowDigest | None] = {}  # Files that went while half read.
        self._cursors: dict[str, FileCursor] = {}
        self._open: dict[str, GrowingFile] = {}  # The most recently read last.
        self._queue: deque[tuple[str, Status]] = deque()
        self._stalled: dict[str, tuple[float, str]] = {}  # Since when, and why.
        self._next_scan, self._dry, self._drained = 0.0, True, False

    def __str__(self) -> str:
        return self._folder

    def backlog(self, columns: Columns) -> Iterator[tuple[Chunk, float]]:
        """Read every file, or of a large folder only some, evenly spaced."""
        statuses = list(self._statuses().items())
        parts = math.ceil(sum(status.size for _, status in statuses) / _BACKLOG_BYTES)
        step = max(min(parts, len(statuses) // _FEWEST_SAMPLED_FILES), 1)
        for path, status in statuses[::-step][::-1]:
            with contextlib.closing(self._file(path, FileCursor())) as file, self._until_end(path):
                while (chunk := file.take(status, sys.maxsize, columns)) is not None:
                    yield chunk, 1 / step

    def prepare(self, columns: Sequence[str], optional: Collection[str], digests: Digests) -> None:
        self._duplicates = Deduplicator(digests, self._file, columns, self._say)
        self._optional = optional
        self.seek(self.position())

    def take(self, rows: int, columns: Columns) -> Chunk | None:
        if _advance(self._tracing):
            return _BUSY
        if self._dry:
            time.sleep(min(max(self._next_scan - time.monotonic(), 0), POLL_SECONDS))
            if time.monotonic() >= self._next_scan:
                with self._deferring_outage(self._folder):
                    self._scan()
        while self._queue:
            if (chunk := self._read(*self._queue[0], rows, columns)) is not None:
                self._dry = self._drained = False
                return chunk
            self._queue.popleft()
            self._work = None
        self._dry = True
        self._forget()
        return None

    def drained(self) -> bool:
        return self._drained

    def position(self) -> Any:
        return {redacted(path): cursor.stored() for path, cursor in self._cursors.items()}

    def seek(self, position: Any) -> None:
        self._close(*self._open)
        remote = self._statuses() if "://" in self._folder else {}
        urls = {name: url for url in remote for name in (files.bare(url), redacted(url))}
        self._cursors = {
            urls.get(redacted(at), at): FileCursor.of(fields) for at, fields in position.items()
        }
        for path, each in self._cursors.items():
            each.settled &= not each.held_back  # So that it is warned of again.
            if self._duplicates and each.digest:
                each.digest.path = path
                self._duplicates.digests.keep(each.digest)
        self._queue.clear()
        self._work, self._tracing = None, self._hash_recent_files()
        self._next_scan, self._dry, self._drained = 0.0, True, False

    def skip_to_the_end(self) -> None:
        for path, status in self._statuses().items():
            self._cursors[path] = GrowingFile.cursor_at_the_end(path, status)

    def saved(self) -> None:
        pass

    def close(self) -> None:
        self._close(*self._open)
        self._warn_of_stalls(before=time.monotonic())

    def _close(self, *paths: str) -> None:
        for path in self._open.keys() & paths:
            self._open.pop(path).close()

    def _file(self, path: str, cursor: FileCursor) -> GrowingFile:
        return GrowingFile(path, self._folder, cursor, self.reading, self._optional)

    def _read(self, path: str, status: Status, rows: int, columns: Columns) -> Chunk | None:
        if status.inode and (status_of(path) or status._replace(inode=0)).inode != status.inode:
            self._close(path)  # It has been moved. The next scan finds out where to.
            return None
        cursor = self._cursors.setdefault(path, FileCursor())
        file = self._open.pop(path, None) or self._file(path, cursor)
        self._open[path] = file
        if len(self._open) > _MOST_OPEN:
            self._close(next(iter(self._open)))
        with self._deferring_outage(path), self._until_end(path):
            if self._duplicates:
                chunk = self._read_once(file, status, rows, self._duplicates)
            else:
                chunk = file.take(status, rows, columns)
            if chunk is not _BUSY:
                self._stalled.pop(path, None)
            return chunk
        return None

    def _read_once(
        self, file: GrowingFile, status: Status, rows: int, duplicates: Deduplicator
    ) -> Chunk | None:
        """Take the next rows that no other file has given, or `_BUSY` while still comparing."""
        self._work = self._work or duplicates.skip_repeats(file, status)
        try:
            if _advance(self._work):
                return _BUSY
        finally:
            self._cursors[file.path] = file.cursor
        if not file.begun or (chunk := file.take(status, rows, duplicates.columns)) is None:
            return None
        duplicates.note(file, chunk)
        return chunk

    def _hash_recent_files(self) -> Work:
        """Hash the files that were passed over, and the latest, since new ones may repeat them."""
        seen = [(each.seen, path, each) for path, each in self._cursors.items() if each.seen]
        room = _BACKLOG_BYTES
        seen.sort(key=lambda each: (each[0].stamp, each[1]), reverse=True)
        for place, (status, path, cursor) in enumerate(seen):
            if self._duplicates and room > 0:
                again = place < _REREAD_FILES and status.size <= room
                yield from self._duplicates.hash_earlier(self._file(path, cursor), again=again)
            room -= status.size

    @contextlib.contextmanager
    def _until_end(self, path: str) -> Iterator[None]:
        """Stop at a file's unfinished end, or when it has gone."""
        try:
            yield
        except UnfinishedError as error:
            self._stall(path, f"{error}; it is left for its writer to finish")
        except OSError as error:
            if isinstance(error, StoreError) or status_of(path):  # Or else it has just gone.
                raise

    @contextlib.contextmanager
    def _deferring_outage(self, path: str) -> Iterator[None]:
        """Leave for a later scan what a store still fails at after it has been waited for."""
        try:
            yield
        except StoreError as error:
            self._stall(path, f"{error}; training goes on, and it is tried again")
            self._drained, self._next_scan = False, time.monotonic() + _RETRY_SECONDS
            self._warn_of_stalls(before=time.monotonic() - STALL_SECONDS)

    def _stall(self, path: str, why: str) -> None:
        self._stalled[path] = self._stalled.get(path, (time.monotonic(),))[0], why

    def _scan(self) -> None:
        start = time.monotonic()
        if (statuses := self._statuses()) or not self._cursors:  # Empty, it may only be unmounted.
            self._follow_names(statuses)
        for path, status in statuses.items():
            cursor = self._cursors.get(path)
            if not (cursor and cursor.settled and cursor.seen == status):
                self._queue.append((path, status))
        now, self._drained = time.monotonic(), not self._queue
        self._next_scan = now + max((now - start) / _SCANNING_SHARE, POLL_SECONDS)
        self._stalled = {path: each for path, each in self._stalled.items() if path in statuses}
        self._warn_of_stalls(before=now - STALL_SECONDS)

    def _warn_of_stalls(self, before: float) -> None:
        """Warn of files that stalled before a time: once each, until it gives rows again."""
        for path, (since, why) in self._stalled.items():
            if since <= before:
                self._stalled[path] = math.inf, why
                warnings.warn(why, LongtailWarning, stacklevel=2)

    def _statuses(self) -> dict[str, Status]:
        with files.reporting("list", self._folder):
            listed = data_files(self._folder)
            found = {path: status or status_of(path) for path, status in listed.items()}
        return {path: status for path, status in found.items() if status}

    def _follow_names(self, statuses: dict[str, Status]) -> None:
        """Move the cursors of renamed files, as in log rotation, and drop deleted files'."""
        homes = {status.inode: path for path, status in statuses.items() if status.inode}
        moved: dict[str, FileCursor] = {}
        before = list(self._cursors.values())
        for path, cursor in list(self._cursors.items()):
            home = homes.get(cursor.seen.inode, path) if cursor.seen else path
            renamed = home != path and cursor.seen and statuses[home].may_continue(cursor.seen)
            if renamed or path not in statuses:
                del self._cursors[path]
                moved |= {home: cursor} if renamed else {}
                self._close(path, home)
                if renamed and cursor.digest:
                    cursor.digest.path = home
                if not renamed and cursor.seen and not cursor.settled:
                    self._cut_short[path] = cursor.digest
        self._cursors |= moved
        staying = set(map(id, self._cursors.values()))
        for cursor in before:
            if self._duplicates and id(cursor) not in staying and cursor.digest and cursor.seen:
                cursor.digest.just_left = not cursor.seen.inode
                self._duplicates.digests.retire(cursor.digest)

    def _forget(self) -> None:
        """Give up on the files that have gone, now that any copies of them have been found."""
        while self._cut_short:
            path, digest = self._cut_short.popitem()
            if not (self._duplicates and digest) or digest in self._duplicates.digests.gone:
                message = f"{path} was removed before it had been read to its end"
                warnings.warn(message, LongtailWarning, stacklevel=2)
        if self._duplicates:
            self._duplicates.digests.prune()


def _advance(work: Work) -> bool:
    """Run a job for a moment, and tell whether any of it may be left."""
    deadline = time.monotonic() + POLL_SECONDS
    return any(time.monotonic() > deadline for _ in work)
