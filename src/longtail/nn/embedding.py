"""Lookups in one table."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longtail._core import features as core
from longtail.errors import InvalidValueError
from longtail.nn.inputs import as_coordinates, as_offsets, as_weights, check_last_offset
from longtail.nn.module import TableModule, checked_table
from longtail.nn.pooling import Pooler, one_key, strings_for
from longtail.table.keys import KeyArray, KeysLike
from longtail.table.keys import keys as to_keys
from longtail.table.runtime import explaining
from longtail.table.table import Table
from longtail.torch_internals import never_compiled


class OneTable(TableModule):
    """The base of the modules that read one table."""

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
        raw_keys: KeyArray | None = None,
    ) -> Tensor:
        """`raw_keys` are the keys of `raw`, if `values` has them in another order."""
        tables, shape = [self.table], (*bags, self.table.dim)
        strings = strings_for(tables, values if raw_keys is None else raw_keys, raw)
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


class Embedding(OneTable):
    """Each key's row. A key with no row reads as its initial value in training, else as zeros.

    Args:
        padding_key: A key that reads as zeros, takes no gradient and is never counted.
    """

    def __init__(self, table: Table, padding_key: int | str | None = None) -> None:
        super().__init__(table, Pooler.checked("sum", None, padding_key))

    @never_compiled
    def forward(self, keys: KeysLike) -> Tensor:
        """Keys of any shape give a float32 tensor of shape (*keys.shape, dim)."""
        values = to_keys(keys)
        return self._pool(keys, values, None, None, values.shape)


class EmbeddingBag(OneTable):
    """Pools the rows of each bag of keys, without gathering them first.

    Args:
        mode: "sum"; "mean", which divides by the sum of the weights; "sqrtn", which divides by
            the root of the sum of their squares; or "max". An empty bag or a zero divisor gives
            zeros.
        max_norm: Rows longer than this are scaled down to it as they are read. The stored rows
            stay as they are, and the gradient goes through the scaling.
        include_last_offset: Whether `offsets` ends with the number of keys.
        padding_key: A key that is left out of its bag.
        default_key: A key that stands in, at weight 1, for a bag that is empty or all padding. Its
            row is learned like any other.
    """

    def __init__(
        self,
        table: Table,
        mode: str = "mean",
        max_norm: float | None = None,
        include_last_offset: bool = False,
        padding_key: int | str | None = None,
        default_key: int | str | None = None,
    ) -> None:
        super().__init__(table, Pooler.checked(mode, max_norm, padding_key))
        self._default = one_key("default_key", default_key)
        if default_key is not None and self._default == self._pooler.padding:
            raise InvalidValueError("default_key and padding_key are one key; choose two")
        self.include_last_offset = include_last_offset

    @never_compiled
    def forward(
        self, keys: KeysLike, offsets: Any = None, per_sample_weights: Any = None
    ) -> Tensor:
        """Returns (B, dim) float32.

        Args:
            keys: (N,), all bags end to end; or (B, L), a bag to a row, with no offsets; or a
                sparse COO tensor of shape (..., L) whose values are ids, which gives (..., dim).
            offsets: (B,), where each bag starts. With 3 keys, [0, 2, 2] means sizes 2, 0, 1.
            per_sample_weights: In the shape of `keys`, or of a sparse tensor's values. They
                receive a gradient.
        """
        if torch.is_tensor(keys) and keys.is_sparse:
            return self._pool_sparse(keys, offsets, per_sample_weights)
        values = to_keys(keys)
        bounds = self._bounds(values.shape, offsets)
        weights = as_weights("per_sample_weights", per_sample_weights, values.shape)
        bags = (len(bounds) - 1,)
        if self._default is None:
            return self._pool(keys, values, bounds, weights, bags)
        with explaining():
            filled = core.fill_empty(values.ravel(), bounds, self._default, self._pooler.padding)
        return self._pool(keys, *filled[:2], _moved(weights, filled[2]), bags, values)

    def _pool_sparse(self, ids: Tensor, offsets: Any, per_sample_weights: Any) -> Tensor:
        if offsets is not None:
            raise InvalidValueError(
                "a sparse tensor says which bag each id is in; drop the offsets"
            )
        values, rows, bags = as_coordinates(ids)
        weights = as_weights("per_sample_weights", per_sample_weights, values.shape)
        grouped = core.group(values, rows, math.prod(bags), self._default, self._pooler.padding)
        return self._pool(None, *grouped[:2], _moved(weights, grouped[2]), bags)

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


def _moved(weights: Tensor | None, positions: NDArray[np.int64]) -> Tensor | None:
    """The weights of regrouped keys. The position past the last is the default key's."""
    if weights is None:
        return None
    return torch.cat([weights, weights.new_ones(1)]).index_select(0, torch.from_numpy(positions))
