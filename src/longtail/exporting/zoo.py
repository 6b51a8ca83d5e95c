"""Cuts a run's model at its lookups, for export."""

import copy
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from longtail.bundle import layout
from longtail.bundle.layout import (
    Layout,
    Lengths,
    LookupSpec,
    NetworkSpec,
    Numbers,
    Output,
    Vectors,
)
from longtail.config.run import ResolvedConfig
from longtail.errors import InvalidValueError
from longtail.exporting.exporter import Cut, Exporter
from longtail.exporting.graph import UntraceableError
from longtail.exporting.next_item import NextItemCut
from longtail.exporting.probes import probe
from longtail.exporting.shards import tables_for
from longtail.exporting.tables import Tables
from longtail.exporting.tabulated import NumberTables, TabulatedCut
from longtail.files import PathLike
from longtail.models.base import Network
from longtail.models.lookups import Read
from longtail.models.next_item import NextItemModel
from longtail.models.recommender import Recommender
from longtail.models.schema import Inputs
from longtail.serving.feeding import Columns, Tensors
from longtail.table.table import Table

_SCORES = "scores"


def exporter_for(
    config: ResolvedConfig,
    model: Recommender,
    path: PathLike,
    quantize: str | None,
    numbers: NumberTables | None = None,
    records: Sequence[Table] = (),
    dense: str = "float32",
) -> Exporter:
    """Makes the exporter of a run's model. `records` has its side tables and histories."""
    # A user's network that loops over a sequence is traced at the sequences' greatest length.

    def at(length: int | Literal["longest"]) -> Exporter:
        cut = _RunCut(config, model, length, records)
        return Exporter(TabulatedCut(cut, numbers) if numbers else cut, path, quantize, dense)

    assert len(records) == config.context.tables
    if isinstance(model, NextItemModel):
        return Exporter(NextItemCut(config, model, records), path, quantize, dense)
    try:
        return at("longest")
    except UntraceableError:
        if not model.schema.sequences:
            raise
    lengths = [
        getattr(config.features[name], "max_length", None) for name in model.schema.sequences
    ]
    if None in lengths:
        raise InvalidValueError(
            "this network is exported at one length; give each list a max_length"
        )
    return at(max(filter(None, lengths)))


def numbered_tables(config: ResolvedConfig, model: Recommender) -> Tables:
    """Numbers a model's tables as an exporter would, without tracing anything."""
    if isinstance(model, NextItemModel):
        return NextItemCut(config, model, ()).tables
    return _RunCut(config, model, "longest").tables


class _RunCut(Cut):
    """A run's cut: one network, or three so that two towers each run alone, on one row if able."""

    model: Recommender

    def __init__(
        self,
        config: ResolvedConfig,
        model: Recommender,
        length: int | Literal["longest"],
        records: Sequence[Table] = (),
    ) -> None:
        self.model, self.tables, self._spec = model, tables_for(model), config.spec
        self._reads = model.reads()
        data, sides = config.data, list(model.net._towers)
        outputs = {name: Output(tensor=_SCORES, column=i) for i, name in enumerate(data.labels)}
        vectors = tuple(f"{side}_vector" for side in sides)
        for name in vectors:
            if name in outputs:
                raise InvalidValueError(f"the label {name!r} is named like a tower's output")
            size = getattr(config.model, "vector_dim")  # noqa: B009
            outputs[name] = Output(tensor=name, size=size, default=False)
        towers = [self._tower(*pair) for pair in zip(sides, vectors, strict=True)]
        whole = {} if towers else self._pooled("", self._spec.features) | self._sequences(length)
        others = {*data.ignore, *data.unused, *data.targets.columns} - set(self._spec.columns)
        self.tables.add_records(records)
        self.layout = Layout(
            spec=self._spec,
            networks=(*towers, NetworkSpec(tensors=whole, takes=vectors, gives=(_SCORES,))),
            tables=self.tables.shapes(None),
            outputs=outputs,
            ignored=tuple(sorted(others)),
            reading=data.reading,
            targets=data.targets,
            summaries=data.summaries,
            context=config.context,
        )

    def modules(self) -> Sequence[nn.Module]:
        net = self._net()
        runs = [_tower(side) for side in net._towers] + [_match if net._towers else _whole]
        networks = zip(runs, self.layout.networks, strict=True)
        return [_Part(net, run, [*network.tensors, *network.takes]) for run, network in networks]

    def probe(self, rows: int, longest: int) -> Columns:
        return probe(self.layout, self.tables, rows, longest)

    def eager(self, columns: Columns) -> Tensors:
        batch = self._spec.encode(columns, decimal=self.layout.reading.mark)
        net, inputs = self._net(), self.model.look_up(batch).to("cpu")
        results = [*net._scores(inputs).T, *(tower.read(inputs) for tower in net._towers.values())]
        return {name: one.numpy() for name, one in zip(self.layout.outputs, results, strict=True)}

    def _net(self) -> Network:
        net = self.model.net
        return net if net._device.type == "cpu" else copy.deepcopy(net).cpu()

    def _tower(self, side: str, vector: str) -> NetworkSpec:
        features = self.model.net._towers[side].features
        return NetworkSpec(tensors=self._pooled(f"{side}_", features), gives=(vector,))

    def _pooled(self, prefix: str, features: Collection[str]) -> dict[str, layout.Tensor]:
        tensors: dict[str, layout.Tensor] = {}
        for part in ("embeddings", "wide"):
            if reads := [
                one for one in self._reads if one.input == part and one.feature in features
            ]:
                lookups, shape = tuple(map(self._lookup, reads)), (len(reads), reads[0].dim)
                tensors[prefix + part] = Vectors(lookups=lookups, shape=shape)
        if counts := self.model.statistics:
            reads = counts.reads("statistics")
            lookups = tuple(
                self.tables.converted(read.feature, table, counts.inputs_of)
                for read, table in zip(reads, counts.own, strict=True)
            )
            tensors["statistics"] = Vectors(lookups=lookups, shape=(len(counts.cells),))
        if cells := [name for name in self.model.schema.numbers if name in features]:
            names = tuple(dict.fromkeys(cells))
            tensors[prefix + "numbers"] = Numbers(features=names, shape=(len(cells),))
        return tensors

    def _sequences(self, length: int | Literal["longest"]) -> dict[str, layout.Tensor]:
        tensors: dict[str, layout.Tensor] = {}
        for read in (one for one in self._reads if one.input == "sequences"):
            vectors = Vectors(lookups=(self._lookup(read),), shape=(read.dim,), length=length)
            tensors[f"sequence{read.position}"] = vectors
            tensors[f"lengths{read.position}"] = Lengths(feature=read.feature)
        return tensors

    def _lookup(self, read: Read) -> LookupSpec:
        weighted = getattr(self._spec.features[read.feature], "weighted", False)
        return self.tables.lookup(
            read.feature, read.lookup, pooling=read.pooling, weighted=weighted
        )


_Run = Callable[[Any, dict[str, Tensor]], Tensor]


class _Part(nn.Module):
    def __init__(self, net: Network, run: _Run, names: Sequence[str]) -> None:
        super().__init__()
        self.net, self._run, self._names = net, run, names

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
        return (self._run(self.net, dict(zip(self._names, inputs, strict=True))),)


def _inputs(net: Network, tensors: dict[str, Tensor], prefix: str = "") -> Inputs:
    """Builds `Inputs` within a graph. A part with no features is no input, and is made empty."""
    rows, schema = next(iter(tensors.values())).shape[0], net.schema
    shapes = {"embeddings": (0, schema.dim), "wide": (0, len(schema.tasks)), "numbers": (0,)}
    pooled = [
        tensors[prefix + part] if prefix + part in tensors else torch.zeros(rows, *shape)
        for part, shape in shapes.items()
    ]
    if "statistics" in tensors:
        parts = [tensors[name] for name in ("numbers", "statistics") if name in tensors]
        pooled[-1] = torch.cat(parts, 1)
    count = 0 if prefix else len(schema.sequences)
    ordered = [
        tuple(tensors[f"{stem}{i}"] for i in range(count)) for stem in ("sequence", "lengths")
    ]
    return Inputs._make(itertools.chain(pooled, ordered))


def _whole(net: Network, tensors: dict[str, Tensor]) -> Tensor:
    return net._scores(_inputs(net, tensors))


def _tower(side: str) -> _Run:
    def run(net: Network, tensors: dict[str, Tensor]) -> Tensor:
        inputs = _inputs(net, tensors, f"{side}_")
        vectors: Tensor = net._towers[side](inputs.embeddings, inputs.numbers)
        return vectors

    return run


def _match(net: Any, tensors: dict[str, Tensor]) -> Tensor:
    scores: Tensor = net._activate(net.match(*tensors.values()))
    return scores
