"""DeepFM (Guo et al., 2017): a factorisation machine and an MLP over the same embeddings."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from longtail.models.base import Inputs, NetOptions, Sizes, Width, mlp


class DeepFMOptions(NetOptions):
    """The widths of the MLP's hidden layers, and the dropout after each."""

    uses_wide: ClassVar[bool] = True

    name: Literal["deepfm"] = "deepfm"
    hidden: tuple[Width, ...] = Field(default=(256, 128), min_length=1)
    dropout: float = Field(default=0.3, ge=0, lt=1)

    def build(self, sizes: Sizes) -> nn.Module:
        return DeepFM(sizes, self)


class DeepFM(nn.Module):
    """logit = sum_i w_i + sum_{i<j} <e_i, e_j> + MLP(e_1, ..., e_F, numbers).

    Several labels share the embeddings, so each learns its own weights for the D terms of the
    inner product.
    """

    def __init__(self, sizes: Sizes, options: DeepFMOptions) -> None:
        super().__init__()
        widths = [sizes.features * sizes.dim + sizes.numbers, *options.hidden]
        self.deep = mlp(widths, options.dropout).append(nn.Linear(widths[-1], sizes.outputs))
        several = sizes.outputs > 1
        self.pair_weights = nn.Parameter(torch.ones(sizes.dim, sizes.outputs)) if several else None

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, T) logits."""
        e = inputs.embeddings
        pairs = 0.5 * (e.sum(1).square() - (e * e).sum(1))
        fm = pairs.sum(1, keepdim=True) if self.pair_weights is None else pairs @ self.pair_weights
        deep: Tensor = self.deep(torch.cat([e.flatten(1), inputs.numbers], dim=1))
        return inputs.wide.sum(1) + fm + deep
