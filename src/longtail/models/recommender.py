"""A whole model: the lookups, then a dense network that can also run without them."""

import torch
from torch import Tensor, nn

from longtail.data.batch import Batch
from longtail.data.features import FeatureSpec
from longtail.models.base import Inputs, NetOptions, Sizes
from longtail.models.lookups import Lookups
from longtail.models.tables import TableOptions


class Recommender(nn.Module):
    """Maps a `Batch` to (B, T) logits. Lists are mean-pooled."""

    def __init__(
        self, spec: FeatureSpec, net: NetOptions, tables: TableOptions, *, outputs: int, seed: int
    ) -> None:
        super().__init__()
        self.features = names = list(spec.features)
        self.table_options = tables
        self.sizes = Sizes(
            features=len(names), dim=tables.dim, numbers=len(spec.numbers), outputs=outputs
        )
        vectors = {name: tables.embedding(name, seed) for name in names}
        self.embeddings = Lookups(vectors, tables.dim)
        self.wide: Lookups | None = None
        if net.uses_wide:
            self.wide = Lookups({name: tables.wide(name, seed, outputs) for name in names}, outputs)
        self.net = net.build(self.sizes)

    def look_up(self, batch: Batch) -> Inputs:
        """Everything that the dense network needs."""
        no_weights = torch.empty(len(batch), 0, self.sizes.outputs)
        return Inputs(
            embeddings=self.embeddings(batch),
            wide=no_weights if self.wide is None else self.wide(batch),
            numbers=torch.from_numpy(batch.numbers),
        )

    def forward(self, batch: Batch) -> Tensor:
        """(B, T) logits."""
        logits: Tensor = self.net(self.look_up(batch))
        return logits
