"""DLRM (Naumov et al., 2019): an MLP over the inner products of all pairs of features."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from longtail.models.base import Inputs, NetOptions, Sizes, Width, mlp


class DLRMOptions(NetOptions):
    """Hidden widths of the two MLPs, and the top one's dropout. The bottom one ends at width D."""

    name: Literal["dlrm"] = "dlrm"
    bottom: tuple[Width, ...] = (64,)
    top: tuple[Width, ...] = Field(default=(256, 128), min_length=1)
    dropout: float = Field(default=0.3, ge=0, lt=1)

    def build(self, sizes: Sizes) -> nn.Module:
        return DLRM(sizes, self)


class DLRM(nn.Module):
    """x = bottom(numbers); logit = top(x, <u, v> for each pair u, v of x, e_1, ..., e_F).

    Data without numbers has no bottom MLP, and x is a learned constant.
    """

    pairs: Tensor

    def __init__(self, sizes: Sizes, options: DLRMOptions) -> None:
        super().__init__()
        self.bottom = mlp([sizes.numbers, *options.bottom, sizes.dim]) if sizes.numbers else None
        self.constant = None if sizes.numbers else nn.Parameter(0.01 * torch.randn(sizes.dim))
        row, column = torch.tril_indices(sizes.features + 1, sizes.features + 1, offset=-1)
        self.register_buffer("pairs", row * (sizes.features + 1) + column, persistent=False)
        widths = [(sizes.dim if sizes.numbers else 0) + len(row), *options.top]
        self.top = mlp(widths, options.dropout).append(nn.Linear(widths[-1], sizes.outputs))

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
