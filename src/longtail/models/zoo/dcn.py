"""Deep & Cross Network (Wang et al., 2017): explicit crosses of bounded degree, beside an MLP."""

from typing import Literal

import torch
from torch import Tensor, nn

from longtail.models.base import Count, NetOptions, Network, Share, Widths
from longtail.models.layers import Linear, mlp, name_axis
from longtail.models.schema import Inputs, Names, Schema


class DCNOptions(NetOptions):
    """How many cross layers there are, and the MLP's hidden widths and dropout."""

    name: Literal["dcn"] = "dcn"
    cross_layers: Count = 3
    hidden: Widths = (256, 128)
    dropout: Share = 0.3

    def build(self, schema: Schema) -> Network:
        return DCN(schema, self)


class CrossLayer(nn.Module):
    """x' = x_0 <x, w> + b + x, the paper's equation 3."""

    def __init__(self, columns: Names) -> None:
        super().__init__()
        self.w = Linear(columns, 1, bias=False)
        self.b = nn.Parameter(torch.zeros(len(columns)))
        name_axis(self, ["b"], 0, columns)

    def forward(self, first: Tensor, x: Tensor) -> Tensor:
        crossed: Tensor = first * self.w(x) + self.b + x
        return crossed


class DCN(Network):
    """logit = linear(the last cross layer, the MLP's last layer), both of which start from x_0."""

    def __init__(self, schema: Schema, options: DCNOptions) -> None:
        super().__init__(schema)
        self.crosses = nn.ModuleList(CrossLayer(schema.flat) for _ in range(options.cross_layers))
        self.deep = mlp(schema.flat, options.hidden, dropout=options.dropout)
        self.head = Linear([*schema.flat, *range(options.hidden[-1])], schema.labels)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, T) logits."""
        x = first = inputs.flat()
        for cross in self.crosses:
            x = cross(first, x)
        logits: Tensor = self.head(torch.cat([x, self.deep(first)], dim=1))
        return logits
