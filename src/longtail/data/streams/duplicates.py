"""Passes over the rows of a followed file that repeat another, as a copy or an overlap does."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace

from longtail.data.chunk import Chunk
from longtail.data.formats.places import Status, status_of
from longtail.data.streams.digests import FEWEST_ROWS, Digests, Hashes, RowDigest, short_hashes
from longtail.data.streams.growing import FileCursor, GrowingFile, UnfinishedError
from longtail.errors import InvalidValueError

Work = Iterator[None]
"""A long job that pauses often, so that the trainer can save, publish and hear signals."""

_COMPARED_ROWS = 16_384  # At a time.


@dataclass
class Deduplicator:
    """Moves a file's cursor past the rows that were read from another file.

    Attributes:
        open: makes the reader of a path, from a cursor on.
        columns: those that the digests are hashes of.
    """

    digests: Digests
    open: Callable[[str, FileCursor], GrowingFile]
    columns: Sequence[str]
    say: Callable[[str], None]
    _expected: dict[RowDigest, bytes] = field(default_factory=dict)  # Of an overlap, half written.

    def hash_earlier(self, file: GrowingFile, *, again: bool = False) -> Work:
        """Hash the rows before the cursor, if they have no digest. With `again`, remember them."""
        digest, known = RowDigest(file.path, file.path), file.cursor.digest
        # An old file may lack a column, and need not be readable until it grows.
        with contextlib.suppress(UnfinishedError, InvalidValueError, OSError):
            for chunk in file.earlier_rows(self.columns) if again or not known else ():
                digest.add(hashes := self.digests.hashes(chunk))
                if again:
                    self.digests.remember(known or digest, short_hashes(hashes))
                yield
        if digest.rows and not known:
            file.cursor.digest = digest
            self.digests.keep(digest)

    def skip_repeats(self, file: GrowingFile, status: Status) -> Work:
        """Skip as many of the next rows as any other file has given in the same order.

        A file that differs from the other in any row before either ends is not a copy.
        """
        while (waiting := self._peek(file, status)) is not None:
            yield from self.hash_earlier(file)
            own = file.cursor.digest = file.cursor.digest or RowDigest(file.path, file.path)
            begun = replace(own)
            begun.add(self.digests.hashes(waiting))
            for other in self.digests.extending(begun) if len(waiting) else ():
                digest = replace(own, origin=other.origin)
                lookahead = self.open(file.path, replace(file.cursor, digest=digest))
                yield from self._read_matching(lookahead, status, other, other.rows)
                if digest.rows > own.rows and (yield from self._is_start_of(digest, other)):
                    self._replace(own, digest, other)
                    file.take_over(lookahead)
                    break
                lookahead.close()
            else:
                if not (yield from self._skip_overlap(file, status, own, waiting)):
                    return

    def note(self, file: GrowingFile, chunk: Chunk) -> None:
        """Add rows that have been taken to their file's digest."""
        assert file.cursor.digest
        file.cursor.digest.add(hashes := self.digests.hashes(chunk))
        self.digests.keep(file.cursor.digest)
        self.digests.remember(file.cursor.digest, short_hashes(hashes))

    def _skip_overlap(
        self, file: GrowingFile, status: Status, own: RowDigest, waiting: Chunk
    ) -> Generator[None, None, bool]:
        """Skip a file's first rows if they are another's last, as in a sliding window's exports."""
        expected, first = self._expected.pop(own, b""), short_hashes(self.digests.hashes(waiting))
        if not own.rows and first and self.digests.remembers(first):
            with contextlib.closing(self.open(file.path, replace(file.cursor))) as lookahead:
                head = b"".join(map(short_hashes, self._hashes(lookahead, status, 2 * FEWEST_ROWS)))
            expected = self.digests.ending_from(head) if len(head) == 8 * FEWEST_ROWS else b""
        if not expected:
            return False
        digest, found = replace(own), bytearray()
        lookahead = self.open(file.path, replace(file.cursor, digest=digest))
        for hashes in self._hashes(lookahead, status, len(expected) // 4):
            if not expected.startswith(rows := short_hashes(hashes), len(found)):
                found.clear()
                break
            digest.add(hashes)
            found += rows
            yield
        if not found or lookahead.cursor.digest is not digest:
            lookahead.close()
            return False
        if not own.rows:
            self.say(f"{own.path} starts with rows of another file, which are not read again")
        vars(own).update(vars(digest))
        lookahead.cursor.digest = own
        file.take_over(lookahead)
        self.digests.keep(own)
        self.digests.remember(own, bytes(found))
        self._expected = {own: expected[len(found) :]}
        return True

    def _hashes(self, file: GrowingFile, status: Status, rows: int) -> Iterator[Hashes]:
        """Of the next `rows` rows, or as many as can be read."""
        with contextlib.suppress(UnfinishedError, InvalidValueError):
            while rows:
                if (chunk := file.take(status, min(rows, _COMPARED_ROWS), self.columns)) is None:
                    return
                rows -= len(chunk)
                yield self.digests.hashes(chunk)

    def _peek(self, file: GrowingFile, status: Status) -> Chunk | None:
        digest = file.cursor.digest
        try:
            return file.peek(status, self.columns)
        finally:
            if file.cursor.digest is not digest:  # Another file has taken its name.
                self.digests.retire(digest)

    def _read_matching(
        self, file: GrowingFile, status: Status, other: RowDigest, rows: int
    ) -> Work:
        """Move a cursor on until its digest has `rows` rows, or parts from the `other`."""
        digest = file.cursor.digest
        assert digest
        for hashes in self._hashes(file, status, rows - digest.rows):
            if file.cursor.digest is not digest:
                return
            digest.add(hashes)
            if not digest.may_prefix(other):
                return
            yield

    def _is_start_of(self, digest: RowDigest, other: RowDigest) -> Generator[None, None, bool]:
        common = replace(other, varied=digest.varied)
        if not digest.may_prefix(other) or not common.proves_copy(digest.path):
            return False
        # The probes are far apart. While the other file is there, it can tell of every row.
        same = RowDigest(other.path, other.path)
        if digest.rows < other.rows and (status := status_of(other.path)):
            file = self.open(other.path, FileCursor(digest=same))
            with contextlib.closing(file), contextlib.suppress(OSError):
                yield from self._read_matching(file, status, other, digest.rows)
        return same.rows < digest.rows or not same.may_prefix(other) or same.may_prefix(digest)

    def _replace(self, own: RowDigest, digest: RowDigest, other: RowDigest) -> None:
        if not own.rows:
            self.say(f"{own.path} repeats rows of {other.path}, which are not read again")
        self.digests.drop(own)
        if other in self.digests.gone and digest.rows == other.rows:
            self.digests.drop(other)
        self.digests.keep(digest)
