"""All that a saved table holds apart from its columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from longtail.table.admission import Bloom, BloomShape

if TYPE_CHECKING:
    from longtail.table.table import Table

_BYTES_PER_KEY = 48  # With its count, its last step and its place in the index.
_Count = Annotated[int, Field(ge=0, lt=2**62)]


class _HeaderPart(BaseModel):
    model_config = ConfigDict(frozen=True)  # Unknown fields are ignored: see docs/format.md.


class State(_HeaderPart):
    """The optimizer state that each row carries: `vectors` times dim floats, then `scalars`."""

    name: str
    vectors: int = Field(ge=0, le=16)
    scalars: int = Field(ge=0, le=16)
    initial: float


class SavedBloom(_HeaderPart):
    """The filter's settings, and the shape that they were given."""

    min_count: int
    capacity: int
    error_rate: float
    bits: int
    hashes: int
    lines: int
    ids: int

    def shape_for(self, admit: object) -> BloomShape | None:
        """Its shape, if `admit` is the same filter."""
        same = isinstance(admit, Bloom) and asdict(admit).items() <= self.model_dump().items()
        return BloomShape(self.bits, self.hashes, self.lines, self.ids) if same else None


class Header(_HeaderPart):
    dim: int
    dtype: str
    keep_strings: bool
    rows: _Count
    pending: _Count
    seed: int = Field(ge=0, lt=2**64)
    clock: _Count
    updates: _Count
    admitted: _Count
    evicted: _Count
    overflowed: _Count
    state: State
    bloom: SavedBloom | None
    layout: dict[str, Any]

    @property
    def nbytes(self) -> int:
        """About how much plain memory the rows and counters take."""
        vector = self.dim * (4 if self.dtype == "float32" else 2)
        state = 4 * (self.state.vectors * self.dim + self.state.scalars)
        return self.rows * (vector + state) + (self.rows + self.pending) * _BYTES_PER_KEY


_TOTALS = ("rows", "pending", "admitted", "evicted", "overflowed")


def joined(shards: Sequence[Header]) -> Header:
    """The header of the whole table."""
    totals = {name: sum(getattr(header, name) for header in shards) for name in _TOTALS}
    return shards[0].model_copy(update=totals)


def header_of(table: Table) -> Header:
    bloom = None
    if table._bloom_shape and table.admit:
        bloom = SavedBloom(**asdict(table.admit), **table._bloom_shape._asdict())
    with table._writing() as core:
        name, vectors, scalars, initial = core.state()
        return Header(
            dim=table.dim,
            dtype=table.dtype,
            keep_strings=table._options.keep_strings,
            rows=core.size(),
            pending=core.size(True),
            state=State(name=name, vectors=vectors, scalars=scalars, initial=initial),
            bloom=bloom,
            layout=table._layout,
            **core.counters(),
        )
