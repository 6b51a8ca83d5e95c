"""Batches as bytes, row after row: the form in which rows are shuffled and cached."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail._core import features as core
from longtail.data.batch import BY_ROW, Batch, Ints, offsets_of
from longtail.data.features.encoder import as_texts

Bytes = NDArray[np.uint8]


class Shape(NamedTuple):
    """What it takes to unpack rows: the number of bags, and an empty batch with their fields."""

    features: int
    empty: Batch


class Packed(NamedTuple):
    """Packed rows. Row i is `data[starts[i]:starts[i + 1]]`, and some slack follows the last."""

    data: Bytes
    starts: Ints
    keys: int
    shape: Shape

    @property
    def rows(self) -> int:
        return len(self.starts) - 1

    def slice(self, first: int, last: int) -> Bytes:
        """The bytes of consecutive rows."""
        return self.data[self.starts[first] : self.starts[last]]


def pack(batch: Batch) -> Packed:
    """Pack a batch of at least one row."""
    texts = None
    if batch.texts is not None:
        _, offsets, data = (cells := batch.texts.cast(pa.large_binary())).buffers()
        bounds = np.frombuffer(offsets, np.int64)[cells.offset :][: len(cells) + 1]
        texts = bounds, np.frombuffer(data or b"", np.uint8)
    fields = dict(batch.fields(BY_ROW))
    matrices = [_as_bytes(np.ascontiguousarray(values)) for values in fields.values()]
    data, starts = core.pack(len(batch), batch.keys, batch.offsets, batch.weights, texts, matrices)
    empty = Batch(
        np.empty(0, np.int64),
        np.zeros(1, np.int64),
        texts=texts and pa.array([], pa.large_binary()),
        weights=None if batch.weights is None else np.empty(0, np.float32),
        **{name: values[:0].copy() for name, values in fields.items()},
    )
    return Packed(data, starts, len(batch.keys), Shape(len(batch.offsets[1:]) // len(batch), empty))


def unpack(data: Bytes, starts: Ints, shape: Shape) -> Batch:
    """Unpacks the rows that begin at `starts`, in that order."""
    empty, rows = shape.empty, len(starts)
    fields = {name: np.empty((rows, *v.shape[1:]), v.dtype) for name, v in empty.fields(BY_ROW)}
    keys, offsets, weights, texts = core.unpack(
        data,
        starts,
        shape.features,
        empty.weights is not None,
        empty.texts is not None,
        [_as_bytes(values) for values in fields.values()],
    )
    return Batch(keys, offsets, weights=weights, texts=texts and as_texts(*texts), **fields)


def filtered(packed: Packed, kept: NDArray[np.bool_]) -> Packed:
    """Keeps only the rows that `kept` marks."""
    if kept.all():
        return packed
    return Packed(*core.select_rows(packed.data, packed.starts, kept), packed.shape)


def joined(parts: Sequence[Packed]) -> Packed:
    """Joins the rows of at least one part, in order."""
    runs = [part.slice(0, part.rows) for part in parts]
    data = np.concatenate([*runs, np.zeros(core.SLACK, np.uint8)])
    starts = offsets_of(np.concatenate([np.diff(part.starts) for part in parts]))
    return Packed(data, starts, sum(part.keys for part in parts), parts[0].shape)


class Rooms:
    """Two arrays for rows, used in turn, since fresh pages cost more than filling them."""

    def __init__(self) -> None:
        self._arrays = [np.empty(0, np.uint8)] * 2

    def room_for(self, size: int, keep: int = 0) -> Bytes:
        """Returns the present array, grown to fit `size` bytes, with its first `keep` intact."""
        if len(old := self._arrays[0]) < size + core.SLACK:
            self._arrays[0] = np.empty(2 * size + core.SLACK, np.uint8)  # Resident only if used.
            self._arrays[0][:keep] = old[:keep]
        return self._arrays[0]

    def turn(self) -> Bytes:
        """Switches arrays, and returns the filled one, which is left alone until the next turn."""
        self._arrays.reverse()
        return self._arrays[1]


def _as_bytes(values: np.ndarray) -> Bytes:
    return (values if values.ndim == 2 else values[:, None]).view(np.uint8)
