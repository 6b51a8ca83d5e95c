"""Batches from a source that has no end."""

import dataclasses
import functools
import json
import math
import time
import warnings
from collections.abc import Collection, Generator, Sequence
from typing import Any, Protocol

import pyarrow as pa

from longtail.data.batch import Batch
from longtail.data.chunk import BadRowError, BadRows, Chunk
from longtail.data.features import FeatureSpec, Targets
from longtail.data.reader import Job, Reader, folded
from longtail.errors import CheckpointError, LongtailWarning

POLL_SECONDS = 0.05

_MOST_WARNINGS = 5


class Feed(Protocol):
    """Rows as they arrive. It never reads past what `take` returned, as far as `position` shows."""

    def take(self, rows: int, columns: Sequence[str] | None) -> Chunk | None:
        """At most `rows` more rows, with these columns or all. None each time it has caught up.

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
        """Hear that the present position is in a checkpoint."""

    def close(self) -> None:
        """Let go of files and connections."""


class Stream:
    """A feed's rows, encoded and in batches. Between two calls it holds no rows.

    So its state dict, saved with a model, is just where that model's training data ended.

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
    ) -> None:
        self.skipped = 0
        self._feed, self._spec, self._targets, self._texts = feed, spec, targets, texts
        self._columns = list(dict.fromkeys([*spec.columns, *targets.columns]))
        self._size, self._wait, self._skips = batch_size, wait, skip_bad_rows
        self._warnings = 0
        self._last_row: float | None = None

    def next_batch(self) -> Batch | None:
        """A full batch; or once the first row has waited `wait` seconds, a short one; or None.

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
        return Batch.concatenate(parts) if len(parts) > 1 else next(iter(parts), None)

    def idle_for(self, seconds: float) -> bool:
        """Whether no row is waiting, and none has come for this long."""
        self._last_row = self._last_row or time.monotonic()
        return self._feed.drained() and time.monotonic() - self._last_row >= seconds

    def saved(self) -> None:
        """Hear that the state dict is in a checkpoint."""
        self._feed.saved()

    def state_dict(self) -> dict[str, Any]:
        position = json.dumps(self._feed.position())
        return {"format_version": 1, "position": position, "skipped": self.skipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format_version"] != 1:
            raise CheckpointError("the saved position is from a newer Longtail; upgrade it")
        self._feed.seek(json.loads(state["position"]))
        self.skipped = state["skipped"]

    def _encoded(self, chunk: Chunk) -> Batch | None:
        if not len(chunk):
            self._pass_over(chunk.malformed)
            return None
        batch, _, bad = self._spec.encode_good(chunk, self._targets, self._texts)
        self._pass_over(bad)
        return batch

    def _pass_over(self, bad: BadRows) -> None:
        if bad.count and not self._skips:
            raise BadRowError(
                f"{bad.examples[0]}. To leave such rows out, run again with --skip-bad-rows"
            )
        self.skipped += bad.count
        for example in bad.examples[: _MOST_WARNINGS - self._warnings]:
            self._warnings += 1
            more = "; further ones are only counted" * (self._warnings == _MOST_WARNINGS)
            warnings.warn(f"skipping {example}{more}", LongtailWarning, stacklevel=2)


class Sampled(Reader):
    """Chunks of a feed as one input, to infer from. A column that a chunk lacks is null."""

    def __init__(self, name: str, chunks: Sequence[Chunk]) -> None:
        self.name, self._chunks = name, chunks
        spellings = {folded(n): n for chunk in reversed(chunks) for n in chunk.cells.schema.names}
        names = dict.fromkeys(name for chunk in chunks for name in chunk.cells.schema.names)
        self.columns = [name for name in names if spellings[folded(name)] == name]

    def estimate_rows(self) -> int:
        return sum(map(len, self._chunks))

    def _jobs(self, own: list[str]) -> Generator[Job]:
        return (functools.partial(self._select, chunk, own) for chunk in self._chunks)

    def _select(self, chunk: Chunk, own: list[str]) -> Chunk:
        spelt = {folded(name): name for name in chunk.cells.schema.names}
        found = {name: spelt[folded(name)] for name in own if folded(name) in spelt}
        nulls = pa.nulls(len(chunk), pa.string())
        cells = pa.record_batch([chunk.cells[found[n]] if n in found else nulls for n in own], own)
        lists = {name: chunk.lists[each] for name, each in found.items() if each in chunk.lists}
        return dataclasses.replace(chunk, cells=cells, lists=lists)
