"""Lookups straight from raw values, by the same rules as the features of a config."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longtail.data.features import FeatureSpec, IdList, Number
from longtail.errors import InvalidTypeError
from longtail.nn.embedding import OneTable
from longtail.nn.pooling import Pooler, checked_mode
from longtail.settings import checked
from longtail.table.state import state_of
from longtail.table.table import Table
from longtail.torch_internals import never_compiled

_COLUMN = "input"


class DelimitedEmbeddingBag(OneTable):
    """Splits each string, makes keys of its parts, and pools their rows.

    Args:
        mode: As for `EmbeddingBag`.
        weight_separator: With ":", the part "a:0.5" is the id "a" at weight 0.5.
        max_length: How many of each string's last ids count.
        default_key: The id that stands in for a string that is None or has no parts.
    """

    def __init__(
        self,
        table: Table,
        separator: str = "|",
        mode: str = "mean",
        *,
        weight_separator: str | None = None,
        max_length: int | None = None,
        default_key: int | str | None = None,
    ) -> None:
        super().__init__(table, Pooler(checked_mode(mode)))
        self.feature = checked(
            IdList,
            separator=separator,
            pooling=mode,
            weight_separator=weight_separator,
            max_length=max_length,
            default=default_key,
        )
        self._spec = FeatureSpec(features={_COLUMN: self.feature})

    @never_compiled
    def forward(self, strings: Any) -> Tensor:
        """B strings, in a list, a NumPy or Arrow array or a frame's column, give (B, dim)."""
        if isinstance(strings, str | bytes) or torch.is_tensor(strings):
            raise InvalidTypeError(f"pass a list of strings, not a {type(strings).__name__}")
        texts = [_COLUMN] if state_of(self.table).strings and torch.is_grad_enabled() else []
        batch = self._spec.encode({_COLUMN: strings}, texts=texts)
        weights = None if batch.weights is None else torch.from_numpy(batch.weights)
        return self._pool(batch.texts, batch.keys, batch.offsets, weights, (len(batch),))

    def extra_repr(self) -> str:
        return f"{self.table!r}, {self.feature.separator!r}, mode={self._pooler.mode!r}"


class BucketizedEmbedding(OneTable):
    """The row of each number's bucket: the count of `boundaries` at or below it, or -1 for NaN.

    Numbers and boundaries are compared as float32. Infinity is refused. The boundaries are saved
    with the table, and a load with others is refused.
    """

    def __init__(self, table: Table, boundaries: Sequence[float] | Tensor) -> None:
        super().__init__(table, Pooler())
        edges = boundaries.tolist() if hasattr(boundaries, "tolist") else boundaries
        self.feature = checked(Number, normalize=False, boundaries=edges or ())
        rounded = np.array(self.feature.boundaries, np.float32).tolist()
        state_of(table).layout = {"boundaries": rounded}
        self._spec = FeatureSpec(features={_COLUMN: self.feature})

    @never_compiled
    def forward(self, numbers: Any) -> Tensor:
        """Numbers of any shape give (*shape, dim). No gradient reaches them."""
        try:
            values = numbers.float().numpy(force=True) if torch.is_tensor(numbers) else numbers
            values = np.asarray(values)
        except (TypeError, ValueError) as error:
            raise InvalidTypeError(f"pass an array of numbers: {error}") from None
        batch = self._spec.encode({_COLUMN: values.ravel()})
        return self._pool(None, batch.keys, None, None, values.shape)

    def extra_repr(self) -> str:
        return f"{self.table!r}, {len(self.feature.boundaries or ())} boundaries"
