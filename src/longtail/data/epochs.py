"""Passes over a source: encoded, cached, shuffled and made ready ahead of the model."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from longtail import _core
from longtail.data.batch import Batch, Doubles, Floats
from longtail.data.census import Census, Hashes, row_hashes
from longtail.data.chunk import Chunk
from longtail.data.encoding import Tally, processed
from longtail.data.features import Checked, FeatureSpec, Targets
from longtail.data.holdout import MOST_ROWS, Holdout, Mask
from longtail.data.options import DataOptions
from longtail.data.packing import Packed, filtered, joined, pack, unpack
from longtail.data.prefetch import ahead
from longtail.data.sharing import sendable
from longtail.data.shuffle import (
    RowCache,
    Window,
    consecutive_windows,
    drawn,
    first_row_needed,
    has_room_for,
)
from longtail.data.source import Source
from longtail.errors import LongtailWarning
from longtail.table.ranks import ALONE, Ranks

_SAMPLED_ROWS = 16_384  # To twice as many.
Pick = Callable[[Iterator[Batch]], Iterator[Batch]]

_UNSHUFFLED_WINDOW = 16_384


@sendable
class EncodedChunk(NamedTuple):
    """The good rows of one chunk, and which of them may be held out: those whose lot is low."""

    packed: Packed
    labels: Floats
    weights: Floats | None
    origin: int
    hashes: Hashes
    eligible: Mask
    lots: Doubles | None


class Survey:
    """What the first pass over a source finds.

    Attributes:
        census: of the rows that are trained on or held out.
        held: the rows that are held out.
        rows: how many are trained on.
    """

    def __init__(self) -> None:
        self.census, self.held, self.rows = Census(), RowCache(MOST_ROWS * 3 // 2), 0
        self._sums: Doubles | float = 0.0
        self._weight, self._share = 0.0, 1.0
        self._sampled: list[tuple[Packed, Doubles]] = []
        self._rng = np.random.default_rng(int.from_bytes(b"survey"))

    def add(self, piece: EncodedChunk, trained: Mask, held: Mask) -> None:
        """Take note of a piece's rows."""
        self.census.add(piece.origin, piece.hashes[trained | held])
        if held.any():
            self.held.add(filtered(piece.packed, held))
        tickets = self._rng.random(len(trained))
        weights = trained * (1.0 if piece.weights is None else piece.weights)
        self.rows += int(trained.sum())
        self._sums += np.einsum("i,ij->j", weights, piece.labels, dtype=np.float64)
        self._weight += float(weights.sum(dtype=np.float64))
        if (drawn := trained & (tickets < self._share)).any():
            self._sampled.append((filtered(piece.packed, drawn), tickets[drawn]))
        while self.rows * self._share > 2 * _SAMPLED_ROWS:
            self._share /= 2
            parts, lots = zip(*self._sampled, strict=True)
            drawn = (tickets := np.concatenate(lots)) < self._share
            self._sampled = [(filtered(joined(parts), drawn), tickets[drawn])]

    @property
    def sample(self) -> Batch:
        """An even sample of the rows that are trained on."""
        rows = joined([part for part, _ in self._sampled])
        return unpack(rows.data, rows.starts[:-1], rows.shape)

    @property
    def means(self) -> Doubles:
        """Each label's weighted mean over all the rows that are trained on."""
        return np.asarray(self._sums / (self._weight or 1))


@dataclasses.dataclass
class Epochs:
    """Any number of passes over a source.

    Attributes:
        texts: the features whose ids' text the batches carry.
        shuffle_rows: how many rows are shuffled together; 0 keeps their order.
        cache: whether to parse the source once, into a temporary file. Only then can rows from
            all over it be shuffled together.
        prefetch: how many batches are made ahead; 0 does all the work on the caller's thread.
        holdout_rule: picks the rows that no pass yields.
        complete: turns a batch of `spec` into one of the model, on any thread.
    """

    source: Source
    spec: FeatureSpec
    targets: Targets
    texts: Collection[str] = ()
    shuffle_rows: int = 0
    cache: bool = False
    prefetch: int = 8
    holdout_rule: Holdout = dataclasses.field(default_factory=Holdout)
    complete: Callable[[Batch], Batch] | None = None
    _cached: RowCache | None = None
    _survey: Survey | None = None
    _unreported: Tally | None = None
    _reported: bool = False

    def batches(
        self,
        batch_size: int,
        seed: Sequence[int],
        skip: int = 0,
        pick: Pick = iter,
        *,
        in_step: bool = False,
    ) -> Generator[Batch]:
        """Yields a pass from batch `skip` on, or what `pick` takes of it. `seed` sets the order.

        Args:
            in_step: the source's ranks all draw these batches together, so they can divide the
                parsing of rows that are not cached.
        """
        self.prepare()
        order, depth = seed if self.shuffle_rows else None, self.prefetch
        if self._cached:
            windows = self._cached.windows(order, first_row_needed(batch_size, skip))
        else:
            ranks = self.source.ranks if in_step else ALONE
            windows = consecutive_windows(self._pieces(ranks), self._window_rows)
            depth *= ranks.size == 1  # Ranks can only talk on the caller's thread.
        loaded = ahead(windows, min(depth, 1))
        yield from ahead(_ready(loaded, batch_size, order, skip, pick), depth)
        self._report()

    def prepare(self) -> None:
        """Fill the cache, if there is to be one."""
        if self.cache and self._cached is None:
            cached = RowCache(self._window_rows)
            with contextlib.closing(self._pieces(self.source.ranks)) as pieces:
                for piece in pieces:
                    cached.add(piece)
            self._cached = cached
            self._report()

    def survey(self) -> Survey:
        """Returns what the first pass finds. The first call may have to make that pass."""
        self.prepare()
        if self._survey is None:
            for _ in self._pieces(self.source.ranks):
                pass
            self._report()
        assert self._survey
        return self._survey

    @property
    def rows(self) -> int | None:
        """How many rows a pass has, once they are cached."""
        return self._cached.rows if self._cached else None

    @property
    def _window_rows(self) -> int:
        return self.shuffle_rows or _UNSHUFFLED_WINDOW

    def _pieces(self, ranks: Ranks = ALONE) -> Generator[Packed]:
        tally, holdout_rule = Tally(), self.holdout_rule
        survey = Survey() if self._survey is None else None
        # The bare seed may be what made the data.
        rng = np.random.default_rng([holdout_rule.seed, int.from_bytes(b"hold")])

        def packed(chunk: Chunk) -> tuple[Checked, EncodedChunk | None]:
            batch = (checked := self.spec.encode_good(chunk, self.targets, self.texts)).batch
            if not len(batch):
                return checked, None
            eligible = holdout_rule.eligible(chunk, checked)
            hashes = row_hashes(batch, self.spec, self.targets)
            whole = self.complete(batch) if self.complete else batch
            rows = pack(whole), batch.labels, batch.sample_weights, chunk.origin, hashes
            return checked, EncodedChunk(*rows, eligible, holdout_rule.lots(batch))

        columns = [*self.spec.columns, *self.targets.columns]
        columns += holdout_rule.learned.columns if holdout_rule.learned else []
        pieces = processed(
            self.source, columns, packed, tally, threaded=self.prefetch > 0, ranks=ranks
        )
        with contextlib.closing(pieces):
            for piece in pieces:
                kept = ~holdout_rule.dropped(self.source.names[piece.origin], piece.hashes)
                lots = rng.random(len(kept)) if piece.lots is None else piece.lots
                held = (lots < holdout_rule.share) & piece.eligible & kept
                trained = kept & ~held
                if survey:
                    survey.add(piece, trained, held)
                if trained.any():
                    yield filtered(piece.packed, trained)
        self._survey, self._unreported = self._survey or survey, tally

    def _report(self) -> None:
        """Warns of skipped rows on the caller's thread, once, since every pass skips the same."""
        if self._unreported and not self._reported:
            self._reported = True
            self._unreported.report(self.source)


def with_cache(options: DataOptions, sample: Batch, rows: int) -> DataOptions:
    """Settles `cache`: on unless told not to or short of disk. Without it, shuffling is local."""
    cache = options.cache
    if cache is None:
        cache = has_room_for(len(pack(sample).data) / len(sample) * rows)
    constant = (sample.labels == sample.labels[0]).all(axis=0).any()
    if not cache and constant and rows > options.shuffle_rows > 0:
        warnings.warn(
            "the data seems to be sorted by label, and without data.cache it is shuffled only "
            f"{options.shuffle_rows:,} rows at a time; turn the cache on, with TMPDIR on a disk "
            "that has room, or shuffle the files first",
            LongtailWarning,
            stacklevel=2,
        )
    return options.model_copy(update={"cache": cache})


def _ready(
    windows: Generator[Window], batch_size: int, seed: Sequence[int] | None, skip: int, pick: Pick
) -> Iterator[Batch]:
    with contextlib.closing(windows):
        for batch in pick(drawn(windows, batch_size, seed, skip)):
            distinct = _core.lookup.DistinctKeys(batch.keys, batch.offsets, len(batch))
            yield dataclasses.replace(batch, distinct=distinct)
