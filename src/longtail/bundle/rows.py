"""Rows as a bundle stores them, which is also how they are held and read."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from longtail import _core
from longtail.checkpoint.manifest import BadVersionError
from longtail.errors import InvalidValueError
from longtail.settings import Settings
from longtail.wording import suggest

Encoding: TypeAlias = Literal["float32", "float16", "int8"]
_ENCODINGS = dict(_core.serving.Encoding.__members__)
_SCALE_BYTES = 4

Layer: TypeAlias = _core.serving.Layer


class TableShape(Settings):
    """A table of a bundle. Tables are known by their positions; the name is for people."""

    name: str
    dim: int = Field(ge=1, le=_core.MAX_DIM)
    encoding: Encoding

    @property
    def row_bytes(self) -> int:
        if self.encoding == "int8":
            return self.dim + _SCALE_BYTES
        return self.dim * np.dtype(self.encoding).itemsize


class Rows(NamedTuple):
    """Distinct keys of one table, with their (N, row_bytes) rows, or None if they are removed."""

    table: int
    keys: NDArray[np.int64]
    data: NDArray[np.uint8] | None


def shape_for(name: str, dim: int, quantize: str | None) -> TableShape:
    """Chooses a table's shape and encoding."""
    # Rows that int8 would not shrink, such as first-order weights, stay float32.
    if quantize not in (None, "int8", "float16"):
        raise InvalidValueError(
            f"cannot quantize to {quantize!r}; {suggest(str(quantize), ['int8', 'float16'])}"
        )
    plain = quantize is None or (quantize == "int8" and dim == 1)
    return TableShape.model_validate(
        {"name": name, "dim": dim, "encoding": "float32" if plain else quantize}
    )


def encode(shape: TableShape, vectors: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Copies (N, dim) vectors into (N, row_bytes) stored rows."""
    if shape.encoding == "int8":
        return _to_int8(vectors)
    if shape.encoding == "float16":
        largest = float(np.abs(vectors).max(initial=0))
        if largest > float(np.finfo(np.float16).max):
            raise InvalidValueError(
                f"the table {shape.name!r} holds {largest:g}, too large for float16; "
                "quantize to int8, or not at all"
            )
    return vectors.astype(shape.encoding, order="C").view(np.uint8)


def decode(shape: TableShape, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Turns (N, row_bytes) stored rows into (N, dim) vectors."""
    if shape.encoding != "int8":
        return rows.view(shape.encoding).astype(np.float32)
    scales = rows[:, shape.dim :].copy().view(np.float32)
    return np.asarray(rows[:, : shape.dim].view(np.int8) * scales)


def _to_int8(vectors: NDArray[np.float32]) -> NDArray[np.uint8]:
    scales = np.abs(vectors).max(axis=1, keepdims=True) / np.float32(127)
    steps = vectors / np.where(scales > 0, scales, np.float32(1))
    np.clip(np.rint(steps, out=steps), -127, 127, out=steps)  # A subnormal scale is inexact.
    return np.concatenate([steps.astype(np.int8).view(np.uint8), scales.view(np.uint8)], axis=1)


def core_shapes(shapes: Sequence[TableShape]) -> list[tuple[int, _core.serving.Encoding]]:
    return [(shape.dim, _ENCODINGS[shape.encoding]) for shape in shapes]


def layer_of(
    shapes: Sequence[TableShape],
    rows: Iterable[Rows],
    *,
    overlay: bool = False,
    shared: bool = False,
) -> Layer:
    """Loads rows into a layer in memory, in order. An overlay also hides the keys it removes.

    A server's other processes can read one that is `shared`.
    """
    layer = Layer(core_shapes(shapes), overlay, shared)
    for table, keys, data in rows:
        try:
            layer.put(table, keys, data)
        except ValueError as error:
            name = shapes[table].name
            raise BadVersionError(f"the rows of the table {name!r} are wrong: {error}") from None
    return layer
