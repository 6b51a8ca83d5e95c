"""Encodes a source's rows in their own order, on background threads."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Generator, Sequence
from typing import TypeVar

import pyarrow as pa

from longtail.data.batch import Batch
from longtail.data.cells import taken
from longtail.data.chunk import BadRowError, BadRows, Chunk
from longtail.data.features import Checked, FeatureSpec, Labels, Targets, as_targets
from longtail.data.features.near_duplicate_ids import Matching, near_misses
from longtail.data.formats.reader import Job
from longtail.data.sharing import shared
from longtail.data.source import Source
from longtail.errors import LongtailWarning
from longtail.table.ranks import ALONE, Ranks

T = TypeVar("T")


class Tally:
    """The counts of good and bad rows in one pass over a source."""

    def __init__(self) -> None:
        self.good, self.bad = 0, BadRows()

    def report(self, source: Source) -> None:
        """Warn of the rows that were skipped."""
        if count := self.bad.count:
            first = (
                "" if count == len(self.bad.examples) else f"; the first {len(self.bad.examples)}"
            )
            lines = "".join(f"\n  {example}" for example in self.bad.examples)
            total = self.good + count
            message = f"skipped {count:,} of the {total:,} rows of {source}{first}:{lines}"
            warnings.warn(message, LongtailWarning, stacklevel=2)


def targets_in(source: Source, targets: Targets, group_by: str | None = None) -> Targets:
    """Drops the weight, group or time that a source lacks, so as to measure a model on it."""
    named = {key: getattr(targets, key) for key in ("weight", "group", "time")}
    found = {key: name if name and source.find(name) else None for key, name in named.items()}
    return targets.model_copy(update=found | {"group": group_by or found["group"]})


def encoded(
    source: Source,
    spec: FeatureSpec,
    labels: Labels = (),
    texts: Collection[str] = (),
    matching: Matching | None = None,
) -> Generator[Batch]:
    """Yields every row encoded, in order, in batches of whatever size the readers deliver."""
    with contextlib.closing(_watched(source, spec, labels, texts, (), None, matching)) as pairs:
        yield from (checked.batch for _, checked in pairs)


def with_columns(
    source: Source,
    spec: FeatureSpec,
    keep: Sequence[str],
    only: Collection[str] | None = None,
    matching: Matching | None = None,
    labels: Labels = (),
) -> Generator[tuple[pa.RecordBatch, Batch]]:
    """Yields the raw `keep` columns beside each encoded batch, of all or `only` some features."""
    with contextlib.closing(_watched(source, spec, labels, (), keep, only, matching)) as pairs:
        for chunk, (batch, kept, _) in pairs:
            cells = chunk.cells.select(list(keep))
            yield cells if kept is None else taken(cells, kept), batch


def _watched(
    source: Source,
    spec: FeatureSpec,
    labels: Labels,
    texts: Collection[str],
    keep: Sequence[str],
    only: Collection[str] | None,
    matching: Matching | None,
) -> Generator[tuple[Chunk, Checked]]:
    """Yields each chunk with its encoding, and warns of skipped rows and of unknown ids."""
    read = spec.columns if only is None else [c for name in only for c in spec.columns_of(name)]
    targets, tally = as_targets(labels), Tally()

    def pair(chunk: Chunk) -> tuple[Checked, tuple[Chunk, Checked]]:
        checked = spec.encode_good(chunk, targets, texts, only)
        return checked, (chunk, checked)

    columns = [*read, *targets.columns, *keep]
    with contextlib.closing(processed(source, columns, pair, tally)) as pairs:
        for number, (chunk, checked) in enumerate(pairs):
            if matching:
                for message in () if number else near_misses(chunk, spec, matching.known):
                    warnings.warn(message, LongtailWarning, stacklevel=2)
                matching.add(checked.batch)
            yield chunk, checked
    for message in matching.lost() if matching else ():
        warnings.warn(message, LongtailWarning, stacklevel=2)
    tally.report(source)


def processed(
    source: Source,
    columns: Sequence[str],
    encode: Callable[[Chunk], tuple[Checked, T | None]],
    tally: Tally,
    *,
    threaded: bool = True,
    ranks: Ranks = ALONE,
) -> Generator[T]:
    """Yields what `encode` makes of each chunk that has good rows. Several are parsed at a time."""

    def work(job: Job) -> tuple[int, BadRows, T | None]:
        checked, result = encode(job())
        return len(checked.batch), checked.bad, result

    if ranks.size > 1:
        source.find_blocks()
    if threaded or ranks.size > 1:
        results = shared(source.turns(columns), work, ranks)
    else:
        results = (work(job) for job in source.jobs(columns))
    with contextlib.closing(results):
        for rows, bad, result in results:
            if not source.skip_bad_rows:
                bad.refuse()
            tally.good, tally.bad = tally.good + rows, tally.bad + bad
            if rows and result is not None:
                yield result
    if tally.bad.count and not tally.good:
        raise BadRowError(f"every row is bad; the first is {tally.bad.examples[0]}")
