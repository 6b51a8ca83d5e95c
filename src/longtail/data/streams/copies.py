"""Passes over the rows of a followed file that repeat another, as a copy or an overlap does."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace

from longtail.data.chunk import Chunk
from longtail.data.formats.places import Status, status_of
from longtail.data.streams.growing import GrowingFile, ReadPosition, UnfinishedError
from longtail.data.streams.trails import FEWEST_ROWS, Hashes, Trail, Trails, short_hashes
from longtail.errors import InvalidValueError

Work = Iterator[None]
"""A long job that pauses often, so that the trainer can save, publish and hear signals."""

_COMPARED_ROWS = 16_384  # At a time.


@dataclass
class Copies:
    """Moves a file's mark past the rows that were read from another file.

    Attributes:
        open: makes the reader of a path, from a mark on.
        columns: those that the trails are hashes of.
    """

    trails: Trails
    open: Callable[[str, ReadPosition], GrowingFile]
    columns: Sequence[str]
    say: Callable[[str], None]
    _expected: dict[Trail, bytes] = field(default_factory=dict)  # Of an overlap, half written.

    def trace(self, file: GrowingFile, *, again: bool = False) -> Work:
        """Hash the rows before the mark, if they have no trail. With `again`, remember them."""
        trail, known = Trail(file.path, file.path), file.mark.trail
        # An old file may lack a column, and need not be readable until it grows.
        with contextlib.suppress(UnfinishedError, InvalidValueError, OSError):
            for chunk in file.earlier_rows(self.columns) if again or not known else ():
                trail.add(hashes := self.trails.hashes(chunk))
                if again:
                    self.trails.remember(known or trail, short_hashes(hashes))
                yield
        if trail.rows and not known:
            file.mark.trail = trail
            self.trails.keep(trail)

    def pass_over(self, file: GrowingFile, status: Status) -> Work:
        """Skip as many of the next rows as any other file has given in the same order.

        A file that differs from the other in any row before either ends is not a copy.
        """
        while (waiting := self._peek(file, status)) is not None:
            yield from self.trace(file)
            own = file.mark.trail = file.mark.trail or Trail(file.path, file.path)
            begun = replace(own)
            begun.add(self.trails.hashes(waiting))
            for other in self.trails.ahead_of(begun) if len(waiting) else ():
                trail = replace(own, origin=other.origin)
                scout = self.open(file.path, replace(file.mark, trail=trail))
                yield from self._read_along(scout, status, other, other.rows)
                if trail.rows > own.rows and (yield from self._is_start_of(trail, other)):
                    self._replace(own, trail, other)
                    file.go_on_as(scout)
                    break
                scout.close()
            else:
                if not (yield from self._pass_overlap(file, status, own, waiting)):
                    return

    def note(self, file: GrowingFile, chunk: Chunk) -> None:
        """Add rows that have been taken to their file's trail."""
        assert file.mark.trail
        file.mark.trail.add(hashes := self.trails.hashes(chunk))
        self.trails.keep(file.mark.trail)
        self.trails.remember(file.mark.trail, short_hashes(hashes))

    def _pass_overlap(
        self, file: GrowingFile, status: Status, own: Trail, waiting: Chunk
    ) -> Generator[None, None, bool]:
        """Skip a file's first rows if they are another's last, as in a sliding window's exports."""
        expected, first = self._expected.pop(own, b""), short_hashes(self.trails.hashes(waiting))
        if not own.rows and first and self.trails.remembers(first):
            with contextlib.closing(self.open(file.path, replace(file.mark))) as scout:
                head = b"".join(map(short_hashes, self._hashes(scout, status, 2 * FEWEST_ROWS)))
            expected = self.trails.ending_from(head)
        if not expected:
            return False
        trail, found = replace(own), bytearray()
        scout = self.open(file.path, replace(file.mark, trail=trail))
        for hashes in self._hashes(scout, status, len(expected) // 4):
            if not expected.startswith(rows := short_hashes(hashes), len(found)):
                found.clear()
                break
            trail.add(hashes)
            found += rows
            yield
        if not found or scout.mark.trail is not trail:
            scout.close()
            return False
        if not own.rows:
            self.say(f"{own.path} starts with the last rows of another file; they are read once")
        vars(own).update(vars(trail))
        scout.mark.trail = own
        file.go_on_as(scout)
        self.trails.keep(own)
        self.trails.remember(own, bytes(found))
        self._expected = {own: expected[len(found) :]}
        return True

    def _hashes(self, file: GrowingFile, status: Status, rows: int) -> Iterator[Hashes]:
        """Of the next `rows` rows, or as many as can be read."""
        with contextlib.suppress(UnfinishedError, InvalidValueError):
            while rows:
                if (chunk := file.take(status, min(rows, _COMPARED_ROWS), self.columns)) is None:
                    return
                rows -= len(chunk)
                yield self.trails.hashes(chunk)

    def _peek(self, file: GrowingFile, status: Status) -> Chunk | None:
        trail = file.mark.trail
        try:
            return file.peek(status, self.columns)
        finally:
            if file.mark.trail is not trail:  # Another file has taken its name.
                self.trails.retire(trail)

    def _read_along(self, file: GrowingFile, status: Status, other: Trail, rows: int) -> Work:
        """Move a mark on until its trail has `rows` rows, or parts from the `other`."""
        trail = file.mark.trail
        assert trail
        for hashes in self._hashes(file, status, rows - trail.rows):
            if file.mark.trail is not trail:
                return
            trail.add(hashes)
            if not trail.may_lead_to(other):
                return
            yield

    def _is_start_of(self, trail: Trail, other: Trail) -> Generator[None, None, bool]:
        common = replace(other, varied=trail.varied)
        if not trail.may_lead_to(other) or not common.vouches_for(trail.path):
            return False
        # The probes are far apart. While the other file is there, it can tell of every row.
        same = Trail(other.path, other.path)
        if trail.rows < other.rows and (status := status_of(other.path)):
            file = self.open(other.path, ReadPosition(trail=same))
            with contextlib.closing(file), contextlib.suppress(OSError):
                yield from self._read_along(file, status, other, trail.rows)
        return same.rows < trail.rows or not same.may_lead_to(other) or same.may_lead_to(trail)

    def _replace(self, own: Trail, trail: Trail, other: Trail) -> None:
        if not own.rows:
            self.say(f"{own.path} repeats rows of {other.path}, which are not read again")
        self.trails.drop(own)
        if other in self.trails.gone and trail.rows == other.rows:
            self.trails.drop(other)
        self.trails.keep(trail)
