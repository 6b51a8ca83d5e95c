"""Rows after encoding: what a model is fed."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail._core import features as core

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float32]
Doubles: TypeAlias = NDArray[np.float64]


@dataclasses.dataclass(frozen=True)
class Batch:
    """B rows with F bags of keys, N numbers and T labels (none when predicting) each.

    Attributes:
        keys: (K,), feature-major: every row's bag for the first feature, then the second...
        offsets: (F * B + 1,). Bag `f * B + b` is `keys[offsets[f * B + b]:offsets[... + 1]]`.
        numbers: (B, N).
        labels: (B, T).
        texts: the text that each of `keys` came from, or null; None if no feature keeps its text.
        weights: (K,), 1 in an unweighted feature; None if no feature is weighted.
        sample_weights: (B,), or None.
        groups: (B,), the key of each row's group, or None.
        times: (B,) float64, what orders the rows, and NaN where a row lacks it; or None.
        distinct: each feature's keys without their duplicates, if that was worked out ahead.
    """

    keys: Ints
    offsets: Ints
    numbers: Floats
    labels: Floats
    texts: pa.Array | None = None
    weights: Floats | None = None
    sample_weights: Floats | None = None
    groups: Ints | None = None
    times: Doubles | None = None
    distinct: Any = dataclasses.field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice) -> "Batch":
        """Slices out consecutive rows. Only the keys are copied."""
        start, stop, step = rows.indices(len(self))
        if step != 1 or stop <= start:
            return self.take(np.arange(start, stop, step))
        if stop - start == len(self):
            return self
        starts = self.offsets[:-1].reshape(-1, len(self))[:, start:stop]
        ends = self.offsets[stop :: len(self)]
        runs = list(map(slice, starts[:, 0].tolist(), ends.tolist())) or [slice(0, 0)]
        moved = offsets_of(ends - starts[:, 0])
        offsets = np.append(starts + (moved[:-1] - starts[:, 0])[:, None], moved[-1])
        return self._select(offsets, rows, lambda values: _join([values[run] for run in runs]))

    def take(self, rows: Ints) -> "Batch":
        """Selects the given rows, in the given order."""
        first_bags = np.arange(0, len(self.offsets) - 1, max(len(self), 1))
        bags = (first_bags[:, None] + rows).ravel()
        starts = self.offsets[bags]
        lengths = self.offsets[bags + 1] - starts
        offsets = offsets_of(lengths)
        positions = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return self._select(offsets, rows, lambda values: values.take(positions))

    def repeated(self, rows: int) -> "Batch":
        """Makes so many rows of a batch of one. Any other stays as it is."""
        return self.take(np.zeros(rows, np.int64)) if len(self) == 1 < rows else self

    def _select(self, offsets: Ints, rows: Ints | slice, by_key: Callable[[Any], Any]) -> "Batch":
        fields = {name: by_key(values) for name, values in self.fields(_BY_KEY)}
        fields |= {name: values[rows] for name, values in self.fields(BY_ROW)}
        return Batch(offsets=offsets, **fields)

    def fields(self, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        """Yields the name and value of each named field that is not None."""
        return ((name, getattr(self, name)) for name in names if getattr(self, name) is not None)

    def bounds(self, feature: int) -> Ints:
        """A view of the B + 1 offsets of one feature's bags."""
        return self.offsets[feature * len(self) : (feature + 1) * len(self) + 1]

    def bag(self, feature: int) -> tuple[Ints, Ints, Floats | None]:
        """Returns one feature's keys, its B + 1 offsets from 0, and its weights."""
        bounds = self.bounds(feature)
        run = slice(bounds[0], bounds[-1])
        weights = None if self.weights is None else self.weights[run]
        return self.keys[run], bounds - bounds[0], weights

    def positions(self, feature: int, length: int) -> tuple[Ints, Ints, Floats | None, Ints]:
        """Returns `bag`'s arrays for B * `length` bags of one key or none, and (B,) lengths.

        Pooling them gives a (B * length, D) sequence with zeros at each row's end. A row with more
        keys keeps its last.
        """
        keys, offsets, weights = self.bag(feature)
        lengths = np.diff(offsets)
        if len(keys) and lengths.max() > length:
            kept = np.repeat(offsets[1:], lengths) - np.arange(len(keys)) <= length
            keys, weights = keys[kept], None if weights is None else weights[kept]
            offsets = offsets_of(lengths := np.minimum(lengths, length))
        starts = np.minimum(offsets[:-1, None] + np.arange(length), offsets[1:, None])
        return keys, np.append(starts, len(keys)), weights, lengths

    def hashes(self, features: Iterable[int], *columns: np.ndarray) -> NDArray[np.uint64]:
        """Hashes each row's bags of some features, with its part of some arrays. Returns (B,)."""
        words = [np.ascontiguousarray(np.c_[each]).view(np.uint32) for each in columns]
        found = core.hash_rows(self.keys, self.offsets, list(features), np.hstack(words))
        return found.view(np.uint64)

    def split(self, size: int) -> Iterator["Batch"]:
        """Cuts it into consecutive batches of at most `size` rows."""
        return (self[start : start + size] for start in range(0, len(self), size))

    @staticmethod
    def concatenate(batches: Sequence["Batch"]) -> "Batch":
        """Joins the rows of one or more batches, one after another."""
        first, batches = batches[0], [batch for batch in batches if len(batch)]
        if len(batches) <= 1:
            return batches[0] if batches else first
        features = (len(batches[0].offsets) - 1) // len(batches[0])
        parts = [(batch, batch.bounds(feature)) for feature in range(features) for batch in batches]
        offsets, bags = np.zeros(1 + sum(len(b.offsets) - 1 for b in batches), np.int64), 0
        for _, bounds in parts:
            offsets[bags : bags + len(bounds)] = bounds + (offsets[bags] - bounds[0])
            bags += len(bounds) - 1
        runs = [(batch, slice(bounds[0], bounds[-1])) for batch, bounds in parts]
        runs = runs or [(first, slice(0, 0))]
        fields = {
            name: _join([getattr(batch, name)[run] for batch, run in runs])
            for name, _ in first.fields(_BY_KEY)
        }
        for name, _ in first.fields(BY_ROW):
            fields[name] = _join([getattr(batch, name) for batch in batches])
        return Batch(offsets=offsets, **fields)


_BY_KEY = ("keys", "texts", "weights")
BY_ROW = ("numbers", "labels", "sample_weights", "groups", "times")


def _join(parts: list[Any]) -> Any:
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pa.concat_arrays(parts)


def offsets_of(lengths: Ints) -> Ints:
    """Turns bags' lengths into offsets: [2, 0, 1] gives [0, 2, 2, 3]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
