"""Rows after encoding: what a model is fed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


@dataclass(frozen=True)
class Batch:
    """B rows of F features, N of them numbers, with T labels (none when predicting).

    Attributes:
        keys: int64, feature-major: every row's bag for the first feature, then the second...
        offsets: (F * B + 1,) int64. Bag `f * B + b` is `keys[offsets[f * B + b]:offsets[... + 1]]`.
        numbers: (B, N) float32, standardised.
        labels: (B, T) float32.
        texts: the text that each of `keys` came from, or null; None if no feature keeps its text.
    """

    keys: NDArray[np.int64]
    offsets: NDArray[np.int64]
    numbers: NDArray[np.float32]
    labels: NDArray[np.float32]
    texts: pa.Array | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: NDArray[np.int64]) -> "Batch":
        """The given rows, in the given order."""
        first_bags = np.arange(0, len(self.offsets) - 1, len(self))
        bags = (first_bags[:, None] + rows).ravel()
        starts = self.offsets[bags]
        lengths = self.offsets[bags + 1] - starts
        offsets = offsets_of(lengths)
        positions = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        texts = None if self.texts is None else self.texts.take(positions)
        return Batch(self.keys[positions], offsets, self.numbers[rows], self.labels[rows], texts)

    def bounds(self, feature: int) -> NDArray[np.int64]:
        """A view of the B + 1 offsets of one feature's bags."""
        return self.offsets[feature * len(self) : (feature + 1) * len(self) + 1]

    def split(self, size: int) -> Iterator["Batch"]:
        """Consecutive batches of at most `size` rows."""
        for start in range(0, len(self), size):
            yield self.take(np.arange(start, min(start + size, len(self))))

    @staticmethod
    def concatenate(batches: Sequence["Batch"]) -> "Batch":
        """The rows of several batches, none of them empty, one after another."""
        features = (len(batches[0].offsets) - 1) // len(batches[0])
        parts = [(batch, batch.bounds(feature)) for feature in range(features) for batch in batches]
        offsets, bags = np.zeros(1 + sum(len(b.offsets) - 1 for b in batches), np.int64), 0
        for _, bounds in parts:
            offsets[bags : bags + len(bounds)] = bounds + (offsets[bags] - bounds[0])
            bags += len(bounds) - 1
        texts = [b.texts[bounds[0] : bounds[-1]] for b, bounds in parts if b.texts is not None]
        return Batch(
            np.concatenate([batch.keys[bounds[0] : bounds[-1]] for batch, bounds in parts]),
            offsets,
            np.concatenate([batch.numbers for batch in batches]),
            np.concatenate([batch.labels for batch in batches]),
            pa.concat_arrays(texts) if texts else None,
        )


def offsets_of(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """[2, 0, 1] gives [0, 2, 2, 3]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
