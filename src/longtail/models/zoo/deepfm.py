"""DeepFM (Guo et al., 2017): a factorisation machine and an MLP over the same embeddings."""

from typing import Literal

import torch
from torch import Tensor, nn

from longtail.data.features import FeatureSpec
from longtail.models.base import NetOptions, Network, Share, Wants, Widths
from longtail.models.layers import PairProducts, mlp, name_axis
from longtail.models.schema import Inputs, Schema


class DeepFMOptions(NetOptions):
    """The widths of the MLP's hidden layers, and the dropout after each."""

    name: Literal["deepfm"] = "deepfm"
    hidden: Widths = (256, 128)
    dropout: Share = 0.3

    def wants(self, spec: FeatureSpec) -> Wants:
        return Wants(fields=spec.keyed, wide=spec.keyed)

    def build(self, schema: Schema) -> Network:
        return DeepFM(schema, self)


class DeepFM(Network):
    """logit = sum_i w_i + sum_{i<j} <e_i, e_j> + MLP(e_1, ..., e_F, numbers).

    Several labels share the embeddings, so each learns its own weights for the D terms of the
    inner product.
    """

    def __init__(self, schema: Schema, options: DeepFMOptions) -> None:
        super().__init__(schema)
        self.deep = mlp(schema.flat, options.hidden, schema.labels, dropout=options.dropout)
        self.pairs = PairProducts()
        weights = torch.ones(schema.dim, len(schema.tasks))
        several = len(schema.tasks) > 1 and len(schema.fields) > 1
        self.pair_weights = nn.Parameter(weights) if several else None
        name_axis(self, ["pair_weights"], 1, schema.labels)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, T) logits."""
        pairs = self.pairs(inputs.embeddings)
        fm: Tensor = (
            pairs.sum(1, keepdim=True) if self.pair_weights is None else pairs @ self.pair_weights
        )
        deep: Tensor = self.deep(inputs.flat())
        return inputs.wide.sum(1) + fm + deep
