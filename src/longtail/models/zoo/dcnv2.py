"""DCN V2 (Wang et al., 2021): cross layers with a matrix, beside or beneath an MLP."""

from typing import Literal

import torch
from torch import Tensor, nn

from longtail.models.base import Count, NetOptions, Network, Share, Width, Widths
from longtail.models.layers import Linear, mlp
from longtail.models.schema import Inputs, Names, Schema


class DCNv2Options(NetOptions):
    """The settings of `dcn`, and a `structure`. With a `rank`, each matrix is a product of two."""

    name: Literal["dcnv2"] = "dcnv2"
    structure: Literal["parallel", "stacked"] = "parallel"
    cross_layers: Count = 2
    rank: Width | None = None
    hidden: Widths = (256, 128)
    dropout: Share = 0.3

    def build(self, schema: Schema) -> Network:
        return DCNv2(schema, self)


class DCNv2(Network):
    """x' = x_0 * (W x + b) + x, where W may be U V^T: the paper's equations 1 and 2.

    In parallel, logit = linear(x_last, MLP(x_0)). Stacked, logit = linear(MLP(x_last)).
    """

    def __init__(self, schema: Schema, options: DCNv2Options) -> None:
        super().__init__(schema)
        flat, self._stacked = schema.flat, options.structure == "stacked"
        self.crosses = nn.ModuleList(
            _affine(flat, options.rank) for _ in range(options.cross_layers)
        )
        self.deep = mlp(flat, options.hidden, dropout=options.dropout)
        beside = [] if self._stacked else flat
        self.head = Linear([*beside, *range(options.hidden[-1])], schema.labels)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, T) logits."""
        x = first = inputs.flat()
        for affine in self.crosses:
            x = first * affine(x) + x
        last = self.deep(x) if self._stacked else torch.cat([x, self.deep(first)], dim=1)
        logits: Tensor = self.head(last)
        return logits


def _affine(columns: Names, rank: int | None) -> nn.Module:
    if rank is None:
        return Linear(columns, columns)
    return nn.Sequential(Linear(columns, rank, bias=False), Linear(rank, columns))
