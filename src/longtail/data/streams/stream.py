"""Batches from a source that has no end."""

import json
import math
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol

from longtail.data.batch import Batch
from longtail.data.chunk import BadRowError, BadRows, Chunk
from longtail.data.features import Checked, FeatureSpec, Targets
from longtail.data.formats.reader import Columns
from longtail.data.streams.digests import Digests, RowDigest
from longtail.data.streams.watch import ColumnMonitor
from longtail.errors import CheckpointError, LongtailWarning

POLL_SECONDS = 0.05

_MOST_WARNINGS = 5


class Feed(Protocol):
    """A source of rows that has no end. Its `position` is just after what `take` has returned."""

    def backlog(self, columns: Columns) -> Iterator[tuple[Chunk, float]]:
        """Sample the rows that there are now, as chunks, each with the share of rows sampled.

        It leaves the position anywhere.
        """

    def prepare(self, columns: Sequence[str], optional: Collection[str], digests: Digests) -> None:
        """Set the columns to read, those that a file may lack, and the digests of rows read."""

    def take(self, rows: int, columns: Columns) -> Chunk | None:
        """Return at most `rows` more rows, or None each time it has caught up.

        It waits for no longer than about `POLL_SECONDS`.
        """

    def drained(self) -> bool:
        """Whether it knows that no row is waiting."""

    def position(self) -> Any:
        """Where the next row is, in a form that JSON can hold."""

    def seek(self, position: Any) -> None:
        """Go to a position."""

    def skip_to_the_end(self) -> None:
        """Pass over all the rows that there are now."""

    def saved(self) -> None:
        """Acknowledge the present position, which is now in a checkpoint."""

    def close(self) -> None:
        """Let go of files and connections."""


class RawRowObserver(Protocol):
    """Sees a stream's raw rows, with columns of its own that they need not have."""

    @property
    def columns(self) -> Sequence[str]: ...

    def see_raw(self, chunk: Chunk, checked: Checked) -> None: ...


class Stream:
    """A feed's rows, encoded and in batches. Between two calls it holds no rows.

    So its state dict, saved with a model, is just where that model's training data ended.

    Args:
        complete: turns each batch of `spec` into one of the model.

    Attributes:
        skipped: how many bad rows have been left out, ever.
    """

    def __init__(
        self,
        feed: Feed,
        spec: FeatureSpec,
        targets: Targets,
        texts: Collection[str] = (),
        *,
        batch_size: int,
        wait: float,
        skip_bad_rows: bool,
        watch: ColumnMonitor | None = None,
        observer: RawRowObserver | None = None,
        complete: Callable[[Batch], Batch] | None = None,
    ) -> None:
        self.skipped, self._complete = 0, complete
        self._feed, self._spec, self._targets, self._texts = feed, spec, targets, texts
        own, self._observer = [*spec.columns, *targets.columns], observer
        self._others = [name for name in observer.columns if name not in own] if observer else []
        self._columns = list(dict.fromkeys([*own, *self._others]))
        self._size, self._wait, self._skips = batch_size, wait, skip_bad_rows
        self._warnings = 0
        self._last_row: float | None = None
        self._watch, self._digests = watch, Digests(self._encode)
        self._latest: tuple[Chunk, Checked] | None = None
        self._prepare()

    def next_batch(self) -> Batch | None:
        """Return a full batch, a short one once its first row has waited `wait` seconds, or None.

        Rows that have already arrived always go into full batches.
        """
        parts: list[Batch] = []
        rows, deadline = 0, math.inf
        while rows < self._size:
            if (chunk := self._feed.take(self._size - rows, self._columns)) is not None:
                self._last_row = time.monotonic()
                if batch := self._encoded(chunk):
                    deadline = min(deadline, self._last_row + self._wait)
                    parts.append(batch)
                    rows += len(batch)
            if not parts or (chunk is None and time.monotonic() >= deadline):
                break
        if self._watch and not parts and self._feed.drained():
            self._watch.catch_up()
        if not parts:
            return None
        batch = Batch.concatenate(parts)
        return self._complete(batch) if self._complete else batch

    def idle_for(self, seconds: float) -> bool:
        """Whether no row is waiting, and none has come for this long."""
        self._last_row = self._last_row or time.monotonic()
        return self._feed.drained() and time.monotonic() - self._last_row >= seconds

    def saved(self) -> None:
        """Tell the feed that the state dict is now in a checkpoint."""
        self._feed.saved()

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": 2,
            "position": json.dumps(self._feed.position()),
            "gone": json.dumps([digest.stored() for digest in self._digests.gone]),
            "watch": json.dumps(self._watch and self._watch.state_dict()),
            "skipped": self.skipped,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format_version"] > 2:
            raise CheckpointError("the saved position is from a newer Longtail; upgrade it")
        if self._watch and (watch := json.loads(state.get("watch", "null"))):
            self._watch.load_state_dict(watch)
        self._prepare()
        self._digests.reset(RowDigest(*fields) for fields in json.loads(state.get("gone", "[]")))
        self._feed.seek(json.loads(state["position"]))
        self.skipped = state["skipped"]

    def _prepare(self) -> None:
        baseline = self._watch and self._watch.baseline
        optional = {*(baseline.optional if baseline else ())} - {*self._targets.columns}
        self._feed.prepare(self._columns, {*optional, *self._others}, self._digests)

    def _encode(self, chunk: Chunk) -> Checked:
        """Encode a chunk, or reuse the result if the feed has just had it hashed."""
        if not self._latest or self._latest[0] is not chunk:
            self._latest = chunk, self._spec.encode_good(chunk, self._targets, self._texts)
        return self._latest[1]

    def _encoded(self, chunk: Chunk) -> Batch | None:
        if not len(chunk):
            self._skip_bad_rows(chunk.malformed)
            return None
        if self._watch:
            self._watch.see(chunk)
        self._skip_bad_rows((checked := self._encode(chunk)).bad)
        if self._observer:
            self._observer.see_raw(chunk, checked)
        return checked.batch

    def _skip_bad_rows(self, bad: BadRows) -> None:
        if bad.count and not self._skips:
            raise BadRowError(
                f"{bad.examples[0]}. To leave such rows out, run again with --skip-bad-rows"
            )
        self.skipped += bad.count
        for example in bad.examples[: _MOST_WARNINGS - self._warnings]:
            self._warnings += 1
            more = "; further ones are only counted" * (self._warnings == _MOST_WARNINGS)
            warnings.warn(f"skipping {example}{more}", LongtailWarning, stacklevel=2)
