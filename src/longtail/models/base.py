"""What all dense networks share. They see looked-up tensors, never keys or tables."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from longtail.data.settings import Settings

Width = Annotated[int, Field(ge=1, le=16_384)]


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


class Dropout(nn.Module):
    """As torch's, but four decisions come from each random word.

    On a CPU, torch draws a number for each element on one thread, which takes about a quarter of
    the time of a small network's step. Here `p` is rounded down to a multiple of 2^-16.
    """

    def __init__(self, p: float) -> None:
        super().__init__()
        self._dropped = int(p * 2**16)

    def forward(self, x: Tensor) -> Tensor:
        """In training, zero each element with probability `p`, and keep the expected value."""
        if not self.training or not self._dropped:
            return x
        words = torch.randint(-(2**63), 2**63 - 1, ((x.numel() + 3) // 4,), device=x.device)
        keep = words.view(torch.int16)[: x.numel()].view(x.shape) >= self._dropped - 2**15
        return x * keep.to(x.dtype).mul_(2**16 / (2**16 - self._dropped))


def mlp(widths: Sequence[int], dropout: float = 0.0) -> nn.Sequential:
    """Linear, batch norm, ReLU and dropout from each width to the next."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        linear = nn.Linear(inputs, outputs, bias=False)  # Batch norm would cancel a bias.
        layers += [linear, nn.BatchNorm1d(outputs), nn.ReLU(), Dropout(dropout)]
    return nn.Sequential(*layers)
