"""The lookups of all features, plain and compact, as one tensor."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

import longtail as lt
from longtail.data.batch import Batch
from longtail.models.compact import Lookup


class Lookups(nn.Module):
    """Maps a `Batch` to (B, F, dim), mean-pooled. All plain tables are read in one call.

    Attributes:
        tables: by feature, the tables behind its lookup.
    """

    def __init__(self, lookups: Mapping[str, Lookup], dim: int) -> None:
        super().__init__()
        self._features, self._dim = list(lookups), dim
        plain = {name: one for name, one in lookups.items() if isinstance(one, lt.Table)}
        compact = {name: one for name, one in lookups.items() if isinstance(one, nn.Module)}
        self.plain = lt.nn.EmbeddingBagCollection(plain, mode="mean") if plain else None
        self.compact = nn.ModuleList(compact.values())
        self.tables = {name: _tables_behind(one) for name, one in lookups.items()}
        self._compact_positions = [self._features.index(name) for name in compact]
        self._order = torch.tensor(list(map([*plain, *compact].index, lookups)))
        self._keeping_text = [
            (position, table)
            for position, tables in enumerate(self.tables.values())
            for table in tables
            if table._options.keep_strings and table.trainable
        ]

    def forward(self, batch: Batch) -> Tensor:
        """(B, F, dim), with the features in their given order."""
        if self.training and batch.texts is not None:
            self._note_texts(batch)
        parts = []
        if self.plain is not None:
            parts.append(self.plain(lt.Jagged(self._features, batch.keys, batch.offsets)))
        for position, module in zip(self._compact_positions, self.compact, strict=True):
            bounds = batch.bounds(position)
            parts.append(module(batch.keys[bounds[0] : bounds[-1]], bounds[:-1] - bounds[0]))
        if len(parts) == 1:
            return torch.unflatten(parts[0], 1, (-1, self._dim))
        joined = torch.unflatten(torch.cat(parts, 1), 1, (-1, self._dim))
        return joined.index_select(1, self._order)

    def _note_texts(self, batch: Batch) -> None:
        assert batch.texts is not None
        for position, table in self._keeping_text:
            start, end = batch.bounds(position)[[0, -1]]
            keys, first = np.unique(batch.keys[start:end], return_index=True)
            table._remember(keys, batch.texts.take(start + first).to_pylist())


def _tables_behind(lookup: Lookup) -> list[lt.Table]:
    return [lookup] if isinstance(lookup, lt.Table) else list(lt.tables(lookup).values())
