"""An embedding that combines the rows of two small tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from longtail.errors import InvalidValueError
from longtail.nn.compact import CompactEmbedding
from longtail.nn.module import checked_table
from longtail.table import checks
from longtail.table.keys import KeyArray, KeysLike, quotient_and_remainder
from longtail.table.keys import keys as to_keys
from longtail.table.remote import Wanted
from longtail.table.state import state_of
from longtail.table.table import Table
from longtail.torch_internals import never_compiled


class MultiHashEmbedding(CompactEmbedding):
    """The quotient-remainder trick: Q + R rows give Q * R distinct vectors.

    With the key read as unsigned, it uses row `key // R % Q` of one table and `key % R` of the
    other. Two ids share both only if they differ by a multiple of Q * R.

    Args:
        buckets: (Q, R), or one number for both.
        combine: "add", "mul" or "concat"; only the last takes tables of different widths. For
            "mul", start one table near 1, as with `init=lt.init.Uniform(0.9, 1.1)`.
    """

    def __init__(
        self,
        quotient: Table,
        remainder: Table,
        buckets: int | tuple[int, int],
        combine: str = "add",
        mode: str = "mean",
    ) -> None:
        dims = [checked_table(self, table).dim for table in (quotient, remainder)]
        if combine not in ("add", "mul", "concat"):
            raise InvalidValueError(f"combine must be add, mul or concat, not {combine!r}")
        if combine != "concat" and dims[0] != dims[1]:
            raise InvalidValueError(f"combine={combine!r} needs tables of one dim, not {dims}")
        if quotient is remainder:
            raise InvalidValueError("the quotient and the remainder need a table each")
        sizes = buckets if isinstance(buckets, Sequence) else (buckets, buckets)
        if len(sizes) != 2:
            raise InvalidValueError(f"buckets must be one number or a pair, not {buckets!r}")
        super().__init__(sum(dims) if combine == "concat" else dims[0], mode)
        self.quotient, self.remainder, self.combine = quotient, remainder, combine
        self.buckets = tuple(checks.integer("buckets", size, 1) for size in sizes)
        for table in (quotient, remainder):
            state_of(table).layout = {"buckets": list(self.buckets), "combine": combine}

    def _held_tables(self) -> Mapping[str, Table]:
        return {"quotient": self.quotient, "remainder": self.remainder}

    def _wanted(self, keys: KeyArray) -> Wanted:
        high, low = quotient_and_remainder(keys, self.buckets)
        return [(self.quotient, high), (self.remainder, low)]

    @never_compiled
    def forward(
        self, keys: KeysLike, offsets: Any = None, per_sample_weights: Any = None
    ) -> Tensor:
        values = to_keys(keys)
        with self._fetched(values.ravel()):
            q, r = (self._read(*pair) for pair in self._wanted(values.ravel()))
        if self.combine == "concat":
            vectors = torch.cat([q, r], 1)
        else:
            vectors = q + r if self.combine == "add" else q * r
        return self._pool(vectors, values.shape, offsets, per_sample_weights)
