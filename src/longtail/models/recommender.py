"""A whole model: the lookups, then a dense network that can also run without them."""

import hashlib
from collections.abc import Mapping

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from longtail.data.batch import Batch
from longtail.data.features import FeatureSpec
from longtail.data.settings import Settings
from longtail.models.base import Inputs, NetOptions, Sizes
from longtail.nn import EmbeddingBagCollection
from longtail.nn.jagged import Jagged
from longtail.table import init
from longtail.table.table import Table


class TableOptions(Settings):
    """How each feature's table is made: the `[tables]` section of a run config."""

    dim: int = Field(default=16, ge=1, le=4096)
    init_std: PositiveFloat = 0.01

    def embedding(self, feature: str, seed: int) -> Table:
        """The table of a feature's vectors, which is named after it."""
        start = init.Normal(std=self.init_std)
        return Table(self.dim, name=feature, init=start, seed=_table_seed(seed, feature))

    def wide(self, feature: str, seed: int, outputs: int) -> Table:
        """The table of a feature's first-order weights, one for each output."""
        name = f"{feature}.wide"
        return Table(outputs, name=name, init=init.Constant(0.0), seed=_table_seed(seed, name))


class Recommender(nn.Module):
    """Maps a `Batch` to (B, T) logits. Lists are mean-pooled."""

    def __init__(
        self, spec: FeatureSpec, net: NetOptions, tables: TableOptions, *, outputs: int, seed: int
    ) -> None:
        super().__init__()
        self.features = names = list(spec.features)
        self.sizes = Sizes(
            features=len(names), dim=tables.dim, numbers=len(spec.numbers), outputs=outputs
        )
        self.embeddings = _pooled({name: tables.embedding(name, seed) for name in names})
        self.wide: EmbeddingBagCollection | None = None
        if net.uses_wide:
            self.wide = _pooled({name: tables.wide(name, seed, outputs) for name in names})
        self.net = net.build(self.sizes)

    def look_up(self, batch: Batch) -> Inputs:
        """Everything that the dense network needs."""
        keys = Jagged(self.features, batch.keys, batch.offsets)
        wide = torch.empty(len(batch), 0) if self.wide is None else self.wide(keys)
        return Inputs(
            embeddings=self.embeddings(keys).unflatten(1, (-1, self.sizes.dim)),
            wide=wide.unflatten(1, (-1, self.sizes.outputs)),
            numbers=torch.from_numpy(batch.numbers),
        )

    def forward(self, batch: Batch) -> Tensor:
        """(B, T) logits."""
        logits: Tensor = self.net(self.look_up(batch))
        return logits


def _pooled(tables: Mapping[str, Table]) -> EmbeddingBagCollection:
    return EmbeddingBagCollection(tables, mode="mean")


def _table_seed(seed: int, name: str) -> int:
    """Derived from the name, so that adding a feature leaves the others' initial rows alone."""
    digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
