"""Lookups in one table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longtail.errors import InvalidValueError
from longtail.nn.inputs import as_offsets, as_weights, check_last_offset
from longtail.nn.module import TableModule, checked_table
from longtail.nn.pooling import Pooler, strings_for
from longtail.table.keys import KeyArray, KeysLike
from longtail.table.keys import keys as to_keys
from longtail.table.table import Table


class _OneTable(TableModule):
    def __init__(self, table: Table, pooler: Pooler) -> None:
        super().__init__()
        self.table = checked_table(self, table)
        self._pooler = pooler

    def _held_tables(self) -> Mapping[str, Table]:
        return {"": self.table}

    def _pool(
        self,
        raw: KeysLike,
        values: KeyArray,
        bounds: NDArray[np.int64] | None,
        weights: Tensor | None,
        bags: tuple[int, ...],
    ) -> Tensor:
        tables, shape = [self.table], (*bags, self.table.dim)
        strings = strings_for(tables, values, raw)
        return self._pooler(
            tables,
            [0],
            values.ravel(),
            bounds,
            weights,
            shape,
            self.training,
            strings,
            self._device,
        )

    def extra_repr(self) -> str:
        return repr(self.table)


class Embedding(_OneTable):
    """Each key's row. A key with no row reads as its initial value in training, else as zeros.

    Args:
        padding_key: A key that reads as zeros, takes no gradient and is never counted.
    """

    def __init__(self, table: Table, padding_key: int | str | None = None) -> None:
        super().__init__(table, Pooler.checked("sum", None, padding_key))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, keys: KeysLike) -> Tensor:
        """Keys of any shape give a float32 tensor of shape (*keys.shape, dim)."""
        values = to_keys(keys)
        return self._pool(keys, values, None, None, values.shape)


class EmbeddingBag(_OneTable):
    """Pools the rows of each bag of keys, without gathering them first.

    Args:
        mode: "sum"; "mean", which divides by the sum of the weights; "sqrtn", which divides by
            the root of the sum of their squares; or "max". An empty bag or a zero divisor gives
            zeros.
        max_norm: Rows longer than this are scaled down to it as they are read. The stored rows
            stay as they are, and the gradient goes through the scaling.
        include_last_offset: Whether `offsets` ends with the number of keys.
        padding_key: A key that is left out of its bag.
    """

    def __init__(
        self,
        table: Table,
        mode: str = "mean",
        max_norm: float | None = None,
        include_last_offset: bool = False,
        padding_key: int | str | None = None,
    ) -> None:
        super().__init__(table, Pooler.checked(mode, max_norm, padding_key))
        self.include_last_offset = include_last_offset

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, keys: KeysLike, offsets: Any = None, per_sample_weights: Any = None
    ) -> Tensor:
        """Returns (B, dim) float32.

        Args:
            keys: (N,), all bags end to end; or (B, L), a bag to a row, with no offsets.
            offsets: (B,), where each bag starts. With 3 keys, [0, 2, 2] means sizes 2, 0, 1.
            per_sample_weights: In the shape of `keys`. They receive a gradient.
        """
        values = to_keys(keys)
        bounds = self._bounds(values.shape, offsets)
        weights = as_weights("per_sample_weights", per_sample_weights, values.shape)
        return self._pool(keys, values, bounds, weights, (len(bounds) - 1,))

    def _bounds(self, shape: tuple[int, ...], offsets: Any) -> NDArray[np.int64]:
        """B + 1 offsets."""
        if len(shape) == 2 and offsets is None:
            return np.arange(shape[0] + 1, dtype=np.int64) * shape[1]
        if len(shape) != 1 or offsets is None:
            given = "without" if offsets is None else "with"
            raise InvalidValueError(
                f"EmbeddingBag got keys of shape {shape} {given} offsets; "
                "pass flat keys with offsets, or keys of shape (bags, length) without"
            )
        bounds = as_offsets(offsets)
        if self.include_last_offset:
            check_last_offset(bounds, shape[0])
            return bounds
        if shape[0] and not bounds.size:
            raise InvalidValueError(f"offsets are empty, so the {shape[0]} keys are in no bag")
        return np.append(bounds, shape[0])

    def extra_repr(self) -> str:
        return f"{self.table!r}, mode={self._pooler.mode!r}"
