"""A whole model: the lookups, then a dense network that can also run without them."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from longtail.data.batch import Batch
from longtail.data.features import FeatureSpec, Number
from longtail.errors import StateError
from longtail.models.base import NetOptions, Wants
from longtail.models.custom import CustomOptions
from longtail.models.fused import FusedNetwork
from longtail.models.lookups import Lookups, Part, Read, TableMaker
from longtail.models.numeric import build_network
from longtail.models.schema import Inputs, Schema, Task
from longtail.models.statistics import Statistics
from longtail.table.remote import Wanted, fetched
from longtail.table.table import Table
from longtail.torch_internals import never_compiled


class Recommender(nn.Module):
    """Maps a `Batch` to (B, T): logits for binary labels, and values for regression labels.

    Attributes:
        features: the features that have ids.
        embeddings: the lookups of their vectors, pooled or in sequence.
        wide: those of their first-order weights, if the network has any.
        statistics: those of their statistics, which the network gets as its last numbers.
        net: the dense network.
    """

    def __init__(
        self, spec: FeatureSpec, net: NetOptions, tables: TableMaker, tasks: Sequence[Task]
    ) -> None:
        super().__init__()
        if (default := torch.get_default_dtype()) != torch.float32:
            raise StateError(
                f"a run's model is float32, but torch's default dtype is {default}; call "
                "torch.set_default_dtype(torch.float32) first"
            )
        net = net.resolved(spec, tasks)
        wants, outputs = net.wants(spec), len(tasks)
        self.embeddings = Lookups(spec, tables.vectors, tables.dim, wants.fields, wants.sequences)
        self.wide = (
            Lookups(spec, lambda name: tables.weights(name, "wide", outputs), outputs, wants.wide)
            if wants.wide
            else None
        )
        self.statistics = Statistics(spec, tables, tasks) if tables.counted else None
        cells = self.statistics.cells if self.statistics else []
        self.features, self.schema = list(spec.keyed), _schema(spec, wants, tables, tasks, cells)
        self.net = build_network(net, self.schema)
        self._fused = None if isinstance(net, CustomOptions) else FusedNetwork(self.net)
        self._tables = [table for name in self.features for table in self.tables_of(name)]

    @never_compiled
    def look_up(self, batch: Batch, *, fuse: bool = False, count: float = 0) -> Inputs:
        """Looks a batch up in the tables, and returns the dense network's inputs, on its device.

        Args:
            fuse: they are for `outputs`, so they may be lazy: see `graph/lazy.py`.
            count: how many times the next step is to add these rows to the statistics.
        """
        found: dict[Hashable, Any] | None = {} if fuse and self.fuses and len(batch) else None
        no_weights = torch.empty(len(batch), 0, len(self.schema.tasks))
        with fetched(self._tables, lambda: self.wanted(batch)):
            numbers = torch.from_numpy(batch.numbers)
            if self.statistics:
                numbers = torch.cat([numbers, self.statistics.numbers(batch, count)], 1)
            inputs = Inputs(
                self.embeddings(batch, found),
                no_weights if self.wide is None else self.wide(batch, found),
                numbers,
                *self.embeddings.in_order(batch, lazy=found is not None),
            )
        return inputs if self.fuses else inputs.to(self.net._device)

    @property
    def fuses(self) -> bool:
        """Whether `outputs` uses fused layers: it does for a built-in network on the CPU.

        A user's own network may rely on hooks, or on the gradient of its inputs.
        """
        return self._fused is not None and self.net._mean.is_cpu

    @property
    def fused_net(self) -> nn.Module:
        """The module that `outputs` runs."""
        return self._fused.twin if self._fused and self.fuses else self.net

    def wanted(self, batch: Batch) -> Wanted:
        """Lists the rows that `look_up` reads, so that sharded tables can travel together."""
        return [each for part in self.lookups.values() for each in part.wanted(batch)]

    def forward(self, batch: Batch) -> Tensor:
        """Scores a batch as (B, T) float32."""
        return self.net._logits(self.net(self.look_up(batch)))

    def outputs(self, inputs: Inputs, *, halved: bool = False) -> Any:
        """What `net` gives for these inputs, but for rounding. Only fused layers are `halved`."""
        return self._fused(inputs, halved) if self._fused and self.fuses else self.net(inputs)

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        """The mean loss of what `net` gave for this batch."""
        device, weights = self.net._device, batch.sample_weights
        return self.net.loss(
            outputs,
            torch.as_tensor(batch.labels, device=device),
            None if weights is None else torch.as_tensor(weights, device=device),
        )

    def item_ids(self, batch: Batch) -> NDArray[np.uint64]:
        """Hashes what the item's tower reads of each row."""
        tower = self.net._towers["item"]
        keyed = [i for i, name in enumerate(self.features) if name in tower.features]
        return batch.hashes(keyed, batch.numbers[:, list(tower.numbers)])

    def reads(self) -> list[Read]:
        """Describes each lookup that `look_up` makes."""
        return [read for name, part in self.lookups.items() for read in part.reads(name)]

    def tables_of(self, feature: str) -> list[Table]:
        """Lists a feature's own tables: its vectors, unless they are another's, and the rest."""
        return [table for part in self.lookups.values() for table in part.tables.get(feature, ())]

    @property
    def lookups(self) -> dict[Part, Lookups]:
        """Those of the three that it has."""
        parts: tuple[Part, ...] = ("embeddings", "wide", "statistics")
        return {name: part for name in parts if (part := getattr(self, name))}


def _schema(
    spec: FeatureSpec, wants: Wants, tables: TableMaker, tasks: Sequence[Task], cells: list[str]
) -> Schema:
    features, names = spec.features, spec.tables
    return Schema(
        dim=tables.dim,
        tasks=tuple(tasks),
        fields=tuple(wants.fields),
        wide=tuple(wants.wide),
        sequences=tuple(wants.sequences),
        numbers=(*(name for name in spec.numbers for _ in range(features[name].width)), *cells),
        _key_meanings={
            name: (features[name].key_meaning, names[name], tables.layouts[name])
            for name in spec.keyed
        },
        _number_meanings={
            name: (one.normalize, one.unit, one.mean, one.std)
            if isinstance(one, Number)
            else one.width
            for name, one in features.items()
        }
        | dict.fromkeys(cells, 1),
    )
