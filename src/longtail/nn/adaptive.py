"""An embedding whose rare ids share rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longtail.errors import InvalidValueError
from longtail.nn.compact import CompactEmbedding
from longtail.nn.module import checked_table
from longtail.nn.pooling import strings_for
from longtail.table import checks
from longtail.table.keys import KeyArray, KeysLike, bucket_of
from longtail.table.keys import keys as to_keys
from longtail.table.remote import Wanted
from longtail.table.state import state_of
from longtail.table.table import Table
from longtail.torch_internals import never_compiled


class AdaptiveEmbedding(CompactEmbedding):
    """Rare ids share hashed rows. A frequent id gets its own, starting from the shared one.

    Args:
        table: The ids' own rows. Its admission filter is the threshold, as in
            `lt.Table(16, admit=lt.admit.Counter(10))`. An evicted id goes back to sharing.
        buckets: How many shared rows there are. They are in the table `.shared`.
    """

    def __init__(self, table: Table, buckets: int, mode: str = "mean") -> None:
        super().__init__(checked_table(self, table).dim, mode)
        self.table, self.buckets = table, checks.integer("buckets", buckets, 1)
        state = state_of(table)
        self.shared = Table(
            table.dim,
            name=state.given_name and f"{state.given_name}.shared",
            init=state.options.init,
            seed=table.seed ^ 0x5EED,
            dtype=table.dtype,
        )
        state_of(self.shared).layout = {"buckets": self.buckets}

    def _held_tables(self) -> Mapping[str, Table]:
        return {"": self.table, "shared": self.shared}

    def _wanted(self, keys: KeyArray) -> Wanted:
        return [(self.table, keys), (self.shared, bucket_of(keys, self.buckets))]

    @never_compiled
    def forward(
        self,
        keys: KeysLike,
        offsets: Any = None,
        per_sample_weights: Any = None,
        *,
        own: Any = None,
    ) -> Tensor:
        """`own`, in the shape of `keys`, says which use their own row, in place of the filter."""
        values = to_keys(keys)
        flat, table = values.ravel(), state_of(self.table).readable
        if own is not None:
            asked = checks.flags("own", own, values.shape).ravel()
        elif self.table.admit is not None:
            asked = np.ones(len(flat), np.bool_)
        else:
            raise InvalidValueError(
                f"{self.table} has no admission filter to tell frequent ids from rare ones; "
                "give it one, such as admit=lt.admit.Counter(10), or pass own="
            )
        with self._fetched(flat):
            held = table.contains(flat)
            sharing, new = ~(asked & held), asked & ~held
            shared = self._read(self.shared, bucket_of(flat, self.buckets), sharing)
            # An id with no row yet is looked up too, so that it is counted and has a gradient.
            strings = strings_for([self.table], values, keys)
            mine = self._read(self.table, flat, asked, strings, initial=False)
        if mine.requires_grad:
            start = shared.numpy(force=True)[new]
            proposal = (flat[new], start, own is not None)
            mine.register_hook(lambda _: table.propose_rows(*proposal))  # type: ignore[no-untyped-call]
        # Zeros, unless another thread's step has just made the row: never add it to the shared one.
        mine = mine - mine.detach() * torch.from_numpy(new).to(mine.device)[:, None]
        return self._pool(shared + mine, values.shape, offsets, per_sample_weights)
