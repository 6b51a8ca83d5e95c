"""The smart stage: all the work on a batch that needs no trained state, done ahead of the model."""

import contextlib
import dataclasses
from collections.abc import Collection, Generator, Iterator, Sequence

import numpy as np

from longtail import _core
from longtail.data.ahead import ahead
from longtail.data.batch import Batch
from longtail.data.cache import RowCache
from longtail.data.chunk import Chunk
from longtail.data.features import Checked, FeatureSpec, Targets
from longtail.data.packing import Packed, pack, unpack, without_rows
from longtail.data.shuffle import Window, consecutive_windows, drawn, first_row_needed
from longtail.data.source import Source
from longtail.data.stream import Tally, processed

_UNSHUFFLED_WINDOW = 16_384


@dataclasses.dataclass
class Epochs:
    """Any number of passes over a source.

    Attributes:
        texts: the features whose ids' text the batches carry.
        shuffle_rows: how many rows are shuffled together; 0 keeps their order.
        cache: whether to parse the source once, into a temporary file. Only then can rows from
            all over it be shuffled together.
        prefetch: how many batches are made ahead; 0 does all the work on the caller's thread.
        held_share: the share of the rows that no pass yields. `held_seed` picks them.
    """

    source: Source
    spec: FeatureSpec
    targets: Targets
    texts: Collection[str] = ()
    shuffle_rows: int = 0
    cache: bool = False
    prefetch: int = 8
    held_share: float = 0
    held_seed: int = 0
    _cached: RowCache | None = None
    _held: list[Batch] | None = None
    _unreported: Tally | None = None
    _reported: bool = False

    def batches(
        self, batch_size: int, seed: Sequence[int], skip: int = 0, step: int = 1
    ) -> Generator[Batch]:
        """One pass: batch `skip`, and each `step`th after it. The seed decides the order."""
        self.prepare()
        order = seed if self.shuffle_rows else None
        if self._cached:
            windows = self._cached.windows(order, first_row_needed(batch_size, skip))
        else:
            windows = consecutive_windows(self._pieces(), self._window_rows)
        loaded = ahead(windows, min(self.prefetch, 1))
        yield from ahead(_ready(loaded, batch_size, order, skip, step), self.prefetch)
        self._report()

    def prepare(self) -> None:
        """Fill the cache, if there is to be one."""
        if self.cache and self._cached is None:
            with contextlib.closing(self._pieces()) as pieces:
                self._cached = RowCache(pieces, self._window_rows)
            self._report()

    def held_out(self) -> Batch | None:
        """The rows that are held out, if any. The first call may take a pass."""
        self.prepare()
        if self._held is None:
            for _ in self._pieces():
                pass
            self._report()
        self._held = [Batch.concatenate(self._held)] if self._held else []
        return self._held[0] if self._held else None

    @property
    def rows(self) -> int | None:
        """How many rows a pass has, once they are cached."""
        return self._cached.rows if self._cached else None

    @property
    def _window_rows(self) -> int:
        return self.shuffle_rows or _UNSHUFFLED_WINDOW

    def _pieces(self) -> Generator[Packed]:
        tally, held = Tally(), []
        rng = np.random.default_rng(self.held_seed)  # A row's side depends on its position alone.

        def packed(chunk: Chunk) -> tuple[Checked, Packed | None]:
            checked = self.spec.encode_good(chunk, self.targets, self.texts)
            return checked, pack(checked.batch) if len(checked.batch) else None

        columns = [*self.spec.columns, *self.targets.columns]
        pieces = processed(self.source, columns, packed, tally, threaded=self.prefetch > 0)
        with contextlib.closing(pieces):
            for piece in pieces:
                if len(rows := np.flatnonzero(rng.random(piece.rows) < self.held_share)):
                    if self._held is None:
                        batch = unpack(piece.data, piece.starts[rows], piece.shape)
                        held.append(dataclasses.replace(batch, texts=None))
                    piece = without_rows(piece, rows)
                if piece.rows:
                    yield piece
        self._held, self._unreported = held if self._held is None else self._held, tally

    def _report(self) -> None:
        """On the caller's thread, and once, since every pass skips the same rows."""
        if self._unreported and not self._reported:
            self._reported = True
            self._unreported.report(self.source)


def _ready(
    windows: Generator[Window], batch_size: int, seed: Sequence[int] | None, skip: int, step: int
) -> Iterator[Batch]:
    with contextlib.closing(windows):
        for number, batch in enumerate(drawn(windows, batch_size, seed, skip)):
            if number % step == 0:
                distinct = _core.lookup.DistinctKeys(batch.keys, batch.offsets, len(batch))
                yield dataclasses.replace(batch, distinct=distinct)
