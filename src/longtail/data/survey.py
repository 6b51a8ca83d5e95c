"""What one pass over all the training rows finds, in bounded memory."""

from typing import NamedTuple

import numpy as np

from longtail.data.batch import Batch, Doubles
from longtail.data.cache import RowCache
from longtail.data.census import Census, Hashes
from longtail.data.holdout import MOST_ROWS, Mask
from longtail.data.packing import Packed, filtered, joined, unpack

_SAMPLED_ROWS = 16_384  # To twice as many.


class Piece(NamedTuple):
    """The good rows of one chunk, and which of them may be held out."""

    packed: Packed
    batch: Batch
    origin: int
    hashes: Hashes
    eligible: Mask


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

    def add(self, piece: Piece, trained: Mask, held: Mask) -> None:
        """Take note of a piece's rows."""
        self.census.add(piece.origin, piece.hashes[trained | held])
        if held.any():
            self.held.add(filtered(piece.packed, held))
        batch, tickets = piece.batch, self._rng.random(len(trained))
        weights = trained * (1.0 if batch.sample_weights is None else batch.sample_weights)
        self.rows += int(trained.sum())
        self._sums += np.einsum("i,ij->j", weights, batch.labels, dtype=np.float64)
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
        """Each label's weighted mean over all of those."""
        return np.asarray(self._sums / (self._weight or 1))
