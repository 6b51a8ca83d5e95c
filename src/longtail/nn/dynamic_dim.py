"""An embedding whose rare ids get short vectors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.nn.compact import CompactEmbedding
from longtail.nn.module import checked_table
from longtail.nn.pooling import strings_for
from longtail.table import checks
from longtail.table.keys import KeyArray, KeysLike
from longtail.table.keys import keys as to_keys
from longtail.table.state import state_of
from longtail.table.table import Table
from longtail.torch_internals import never_compiled


class DynamicDimEmbedding(CompactEmbedding):
    """Rare ids get short vectors. The output is the blocks side by side, zeros where unused.

    Each block is a table, and an id has a row only in those that it has earned. Its count is the
    one in the first, so give that table any admission filter.

    Args:
        blocks: Two or more tables. Every id uses the first.
        threshold: The count from which an id uses each further block. One number t stands for
            t, t², t³ and so on. None leaves the choice to the caller.
    """

    def __init__(
        self,
        blocks: Sequence[Table],
        threshold: int | Sequence[int] | None = None,
        mode: str = "mean",
    ) -> None:
        if not isinstance(blocks, Sequence):
            raise InvalidTypeError(f"blocks must be a list of tables, not {blocks!r}")
        tables = tuple(checked_table(self, table) for table in blocks)
        if len(set(tables)) != len(tables) or len(tables) < 2:
            raise InvalidValueError("a DynamicDimEmbedding needs two or more distinct tables")
        super().__init__(sum(table.dim for table in tables), mode)
        self.blocks = tables
        self._thresholds = None if threshold is None else _thresholds(threshold, len(tables) - 1)
        for table in tables[1:]:
            state_of(table).layout = {"threshold": self._thresholds}

    def _held_tables(self) -> Mapping[str, Table]:
        return {f"block{number}": table for number, table in enumerate(self.blocks)}

    @never_compiled
    def forward(
        self,
        keys: KeysLike,
        offsets: Any = None,
        per_sample_weights: Any = None,
        *,
        blocks: Any = None,
    ) -> Tensor:
        """`blocks`, in the shape of `keys`, says how many each uses, in place of the threshold."""
        values = to_keys(keys)
        flat, strings = values.ravel(), strings_for(self.blocks, values, keys)
        with self._fetched(flat):
            used = self._earned(flat) if blocks is None else self._chosen(blocks, values.shape)
            parts = [self._read(one, flat, used > b, strings) for b, one in enumerate(self.blocks)]
        return self._pool(torch.cat(parts, 1), values.shape, offsets, per_sample_weights)

    def _earned(self, keys: KeyArray) -> NDArray[Any]:
        if self._thresholds is None:
            raise InvalidValueError("this DynamicDimEmbedding has no threshold; pass blocks=")
        counts = state_of(self.blocks[0]).readable.counts(keys)
        return 1 + np.searchsorted(self._thresholds, counts, side="right")

    def _chosen(self, blocks: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        used = np.asarray(blocks.numpy(force=True) if torch.is_tensor(blocks) else blocks)
        if used.shape != shape or (used.size and used.dtype.kind not in "iu"):
            raise InvalidValueError(f"blocks must be integers in the keys' shape, {shape}")
        if (wrong := used[(used < 0) | (used > len(self.blocks))]).size:
            raise InvalidValueError(f"blocks must be from 0 to {len(self.blocks)}, not {wrong[0]}")
        return used.ravel()


def _thresholds(threshold: int | Sequence[int], count: int) -> list[int]:
    if not isinstance(threshold, Sequence):
        base = checks.integer("threshold", threshold, 1)
        return [min(base**power, 2**62) for power in range(1, count + 1)]
    listed = [checks.integer("a threshold", one, 1) for one in threshold]
    if len(listed) != count or listed != sorted(listed):
        raise InvalidValueError(
            f"threshold must have a rising count for each block after the first, {count} in all, "
            f"not {listed}"
        )
    return listed
