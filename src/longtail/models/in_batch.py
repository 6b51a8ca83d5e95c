"""Two towers that learn labelled rows with in-batch negatives, corrected for popularity."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longtail.data.batch import Batch, Ints
from longtail.data.features import FeatureSpec, Id
from longtail.models.lookups import TableMaker
from longtail.models.recommender import Recommender
from longtail.models.schema import Task
from longtail.models.zoo.dssm import DSSMOptions, in_batch_loss
from longtail.table.state import state_of
from longtail.table.table import Table


class InBatchModel(Recommender):
    """Subtracts the log of each item's count from its logits (Yi et al., 2019).

    A popular item is a negative more often, and would else be ranked the lower for it. And where
    another row has a row's own item, that is no negative.
    """

    def __init__(
        self, spec: FeatureSpec, net: DSSMOptions, tables: TableMaker, tasks: Sequence[Task]
    ) -> None:
        super().__init__(spec, net, tables, tasks)
        self._gamma, of_item = net.gamma, self.net._towers["item"].features
        self._counted = [
            (self.features.index(read.feature), read.lookup)
            for read in self.reads()
            if read.feature in of_item
            and isinstance(spec.features[read.feature], Id)
            and isinstance(read.lookup, Table)
        ]

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        _, which, repeats = np.unique(self.item_ids(batch), return_inverse=True, return_counts=True)
        log_counts = np.log(self._counts(batch) + repeats[which], dtype=np.float32)
        arrays = which, log_counts, batch.labels, batch.sample_weights
        items, logs, labels, weights = (
            None if one is None else torch.as_tensor(one, device=self.net._device) for one in arrays
        )
        assert items is not None and labels is not None  # noqa: PT018
        hits = (items[:, None] == items).fill_diagonal_(False)
        logits = self._gamma * outputs.user @ outputs.item.T - logs
        return in_batch_loss(logits.masked_fill(hits, -torch.inf), labels, weights)

    def _counts(self, batch: Batch) -> Ints:
        """Gives each row the tables' count of its item's rarest id, or 0."""
        least = np.full(len(batch), unknown := np.iinfo(np.int64).max)
        for bag, table in self._counted:
            keys, offsets, _ = batch.bag(bag)
            rows = np.diff(offsets) > 0
            least[rows] = np.minimum(least[rows], state_of(table).readable.counts(keys))
        return np.where(least == unknown, 0, least)
