"""What all dense networks share. They see looked-up tensors, never keys or tables."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from longtail.data.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """F features of width D, N numbers, and T outputs."""

    features: int
    dim: int
    numbers: int
    outputs: int


class Inputs(NamedTuple):
    """A batch after the lookups. A network maps it to (B, T) logits.

    Attributes:
        embeddings: (B, F, D), each feature's pooled rows.
        wide: (B, F, T) first-order weights, or (B, 0, T) for a network that asks for none.
        numbers: (B, N).
    """

    embeddings: Tensor
    wide: Tensor
    numbers: Tensor


class NetOptions(Settings):
    """A network's settings: the `[model]` section of a run config."""

    uses_wide: ClassVar[bool] = False

    def build(self, sizes: Sizes) -> nn.Module:
        """A freshly initialised network."""
        raise NotImplementedError


def mlp(widths: Sequence[int], dropout: float = 0.0) -> nn.Sequential:
    """Linear, batch norm, ReLU and dropout from each width to the next."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        linear = nn.Linear(inputs, outputs, bias=False)  # Batch norm would cancel a bias.
        layers += [linear, nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers)
