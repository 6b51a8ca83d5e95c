"""Cuts a next-item model for export: its items' finished vectors, and the network over them."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from longtail.bundle.layout import Layout, Lengths, NetworkSpec, Output, Vectors
from longtail.config.run import ResolvedConfig
from longtail.data.context.spec import HISTORY
from longtail.exporting.exporter import Cut
from longtail.exporting.probes import probe
from longtail.exporting.tables import Tables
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
        self.tables = Tables(nn.Module())
        lookup = self.tables.lookup(HISTORY, self._made[0], weighted=False)
        self.tables.converted(HISTORY, self._made[1], np.asarray)  # So it is never quantized.
        self.tables.add_records(records)
        tensors = {
            "items": Vectors(lookups=(lookup,), shape=(dim,), length="longest"),
            "lengths": Lengths(feature=HISTORY),
        }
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
        return [_Users(net if net._device.type == "cpu" else copy.deepcopy(net).cpu())]

    def probe(self, rows: int, longest: int) -> Columns:
        return probe(self.layout, self.tables, rows, longest)

    def eager(self, columns: Columns) -> Tensors:
        keys, offsets, _ = self._spec.encode(columns, only=[HISTORY]).bag(0)
        lengths = np.diff(offsets)
        items = np.zeros((len(lengths), lengths.max(initial=1), self.model.schema.dim), np.float32)
        items[np.arange(items.shape[1]) < lengths[:, None]] = self._made[0].lookup(keys)
        return {_OUTPUT: self.model.encode(items, lengths)}


class _Users(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[torch.Tensor]:
        return (self.net(*inputs),)
