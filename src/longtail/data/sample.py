"""The rows from which features and labels are worked out."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from longtail._core import features as core
from longtail.data.batch import Batch, Floats, Ints
from longtail.data.chunk import BadRows, DecimalMark
from longtail.data.encoder import Encoder
from longtail.data.features import FeatureSpec, IdList, Labels
from longtail.data.profile import as_text
from longtail.data.source import Source
from longtail.errors import InvalidValueError

ROWS = 100_000


class Sample:
    """Some columns of the first rows of a source's inputs."""

    def __init__(self, source: Source, columns: Sequence[str]) -> None:
        self.source, self.chunks = source, source.sample(columns, ROWS)
        self.rows = sum(map(len, self.chunks))
        if not self.rows:
            sum((chunk.malformed for chunk in self.chunks), BadRows()).refuse()
            raise InvalidValueError(f"{source} has no rows; there is nothing to train on")

    @functools.cached_property
    def decimal(self) -> DecimalMark | None:
        return "," if any(chunk.decimal == "," for chunk in self.chunks) else self.chunks[0].decimal

    def cells(self, column: str) -> list[pa.Array]:
        return [chunk.cells.column(column) for chunk in self.chunks]

    def numbers(self, column: str) -> Floats:
        """NaN where a cell is missing or no number."""
        encoder = Encoder(lambda position: [core.value(position(column), False, True)])
        alone = (replace(chunk, cells=chunk.cells.select([column])) for chunk in self.chunks)
        return np.concatenate([encoder(chunk)[2][:, 0] for chunk in alone])

    def lengths(self, column: str, separator: str) -> Ints:
        """How many items each cell has, as a list."""
        spec = FeatureSpec(features={"x": IdList(separator=separator)})
        parts = (spec.encode_good({"x": as_text(part)}) for part in self.cells(column))
        return np.concatenate([np.diff(part.batch.offsets) for part in parts])

    def encode(self, spec: FeatureSpec, labels: Labels) -> Batch:
        """A bad row is an error, unless the source skips those and some are good."""
        parts = [spec.encode_good(chunk, labels) for chunk in self.chunks]
        batch = Batch.concatenate([part.batch for part in parts])
        if not self.source.skip_bad_rows or not len(batch):
            sum((part.bad for part in parts), BadRows()).refuse()
        return batch
