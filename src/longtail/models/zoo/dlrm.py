"""DLRM (Naumov et al., 2019): an MLP over the inner products of all pairs of features."""

from typing import Literal

import torch
from torch import Tensor, nn

from longtail.models.base import NetOptions, Network, Share, Width, Widths
from longtail.models.layers import mlp
from longtail.models.schema import Inputs, Names, Schema


class DLRMOptions(NetOptions):
    """Hidden widths of the two MLPs, and the top one's dropout. The bottom one ends at width D."""

    name: Literal["dlrm"] = "dlrm"
    bottom: tuple[Width, ...] = (64,)
    top: Widths = (256, 128)
    dropout: Share = 0.3

    def build(self, schema: Schema) -> Network:
        return DLRM(schema, self)


class DLRM(Network):
    """x = bottom(numbers); logit = top(x, <u, v> for each pair u, v of x, e_1, ..., e_F).

    Data without numbers has no bottom MLP, and x is a learned constant.
    """

    pairs: Tensor

    def __init__(self, schema: Schema, options: DLRMOptions) -> None:
        super().__init__(schema)
        numbers, dim = schema.number_cells(), schema.dim
        self.bottom = mlp(numbers, [*options.bottom, dim]) if numbers else None
        self.constant = None if numbers else nn.Parameter(0.01 * torch.randn(dim))
        vectors = ["bottom" if numbers else "constant", *schema.cells(schema.fields)[::dim]]
        row, column = torch.tril_indices(len(vectors), len(vectors), offset=-1)
        self.register_buffer("pairs", row * len(vectors) + column, persistent=False)
        joined: Names = [("bottom", i) for i in range(dim if numbers else 0)]
        joined += [frozenset((u, v)) for i, u in enumerate(vectors) for v in vectors[:i]]
        self.top = mlp(joined, options.top, schema.labels, dropout=options.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, T) logits."""
        if self.bottom is None:
            assert self.constant is not None
            joined = self._interact(self.constant.expand_as(inputs.embeddings[:, 0]), inputs)
        else:
            x = self.bottom(inputs.numbers)
            joined = torch.cat([x, self._interact(x, inputs)], dim=1)
        logits: Tensor = self.top(joined)
        return logits

    def _interact(self, x: Tensor, inputs: Inputs) -> Tensor:
        vectors = torch.cat([x.unsqueeze(1), inputs.embeddings], dim=1)
        return (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
