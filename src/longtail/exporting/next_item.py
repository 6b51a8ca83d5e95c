"""Cuts a next-item model for export: its items' finished vectors, and the network over them."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from longtail.bundle.layout import Layout, Lengths, NetworkSpec, Numbers, Output, Vectors
from longtail.config.run import ResolvedConfig
from longtail.data.context.spec import HISTORY
from longtail.exporting.exporter import Cut
from longtail.exporting.probes import probe
from longtail.exporting.shards import tables_for
from longtail.models.next_item import NextItemModel
from longtail.serving.feeding import Columns, Tensors
from longtail.table import columns
from longtail.table.state import state_of
from longtail.table.table import Table

_OUTPUT = "user_vector"


class NextItemCut(Cut):
    """Its first two tables are made from the model's, and hold what can be recommended."""

    model: NextItemModel

    def __init__(
        self, config: ResolvedConfig, model: NextItemModel, records: Sequence[Table]
    ) -> None:
        self.model, self._spec, data, dim = model, config.spec, config.data, model.schema.dim
        self._made = Table(dim, name="items", seed=0), Table(1, name="events", seed=0)
        self.tables = tables_for(model)
        lookup = self.tables.lookup(HISTORY, self._made[0], weighted=False)
        self.tables.converted(HISTORY, self._made[1], np.asarray)  # So it is never quantized.
        tensors: dict[str, Vectors | Lengths | Numbers] = {
            "items": Vectors(lookups=(lookup,), shape=(dim,), length="longest"),
            "lengths": Lengths(feature=HISTORY),
        }
        if reads := [read for read in model.reads() if read.feature in model.of_users]:
            weighted = (
                getattr(self._spec.features[one.feature], "weighted", False) for one in reads
            )
            lookups = tuple(
                self.tables.lookup(one.feature, one.lookup, pooling=one.pooling, weighted=weighs)
                for one, weighs in zip(reads, weighted, strict=True)
            )
            tensors["embeddings"] = Vectors(lookups=lookups, shape=(len(reads), dim))
        if cells := [name for name in model.schema.numbers if name in model.of_users]:
            tensors["numbers"] = Numbers(features=tuple(dict.fromkeys(cells)), shape=(len(cells),))
        self.tables.add_records(records)
        self.layout = Layout(
            spec=self._spec,
            networks=(NetworkSpec.model_validate({"tensors": tensors, "gives": [_OUTPUT]}),),
            tables=self.tables.shapes(None),
            outputs={_OUTPUT: Output(tensor=_OUTPUT, size=dim)},
            ignored=tuple(sorted({*data.ignore, *data.unused} - set(self._spec.columns))),
            reading=data.reading,
            targets=data.targets,
            context=config.context,
        )

    def refresh(self) -> None:
        keys, vectors, counts = self.model.catalogue()
        for table, rows in zip(self._made, (vectors, counts[:, None]), strict=True):
            table.remove(np.setdiff1d(columns.sorted_keys(state_of(table), "rows"), keys, True))
            differs = ~table.contains(keys) | (table.lookup(keys) != rows).any(axis=1)
            table.upsert(keys[differs], rows[differs])

    def modules(self) -> Sequence[nn.Module]:
        net = self.model.net
        net = net if net._device.type == "cpu" else copy.deepcopy(net).cpu()
        return [_Users(net, [*self.layout.networks[0].tensors])]

    def probe(self, rows: int, longest: int) -> Columns:
        return probe(self.layout, self.tables, rows, longest)

    def eager(self, columns: Columns) -> Tensors:
        keys, offsets, _ = self._spec.encode(columns, only=[HISTORY]).bag(0)
        lengths = np.diff(offsets)
        items = np.zeros((len(lengths), lengths.max(initial=1), self.model.schema.dim), np.float32)
        items[np.arange(items.shape[1]) < lengths[:, None]] = self._made[0].lookup(keys)
        net, own = (
            self.model.net,
            self._spec.encode(columns, only=self.model.described.spec.features),
        )
        given = (torch.from_numpy(one).to(net._device) for one in (items, lengths))
        users = net.own(self.model.inputs_of(own)) if self.model.of_users else ()
        return {_OUTPUT: net(*given, *users).numpy(force=True)}


class _Users(nn.Module):
    def __init__(self, net: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.net, self._names = net, names

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
        given, items = dict(zip(self._names, inputs, strict=True)), inputs[0]
        own = given.get("embeddings", items[:, :0]), given.get("numbers", items[:, 0, :0])
        return (self.net(*inputs[:2], *own[: 2 * (len(inputs) > 2)]),)
