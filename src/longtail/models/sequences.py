"""What the networks that foretell a user's next item share."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from longtail.models.base import Network
from longtail.models.schema import Inputs

# Sequences are padded together if none is this many times as long as another. On a GPU, padding
# costs less than the launches for another group.
_GROWTH = {"cpu": 3, "cuda": 16}

Mix = Callable[[Tensor], Tensor]


class NextItemNetwork(Network):
    """score = <the user's vector, the item's>. The user's is made from earlier items' vectors."""

    def items(self, inputs: Inputs) -> Tensor:
        """Maps C items' features to their (C, D) vectors."""
        raise NotImplementedError

    def own(self, inputs: Inputs) -> tuple[Tensor, ...]:
        """Picks from B users' features what it reads: any embeddings and numbers."""
        return ()

    def forward(self, items: Tensor, lengths: Tensor, *own: Tensor) -> Tensor:
        """Maps (B, L, D) items' vectors, and how many of them are real, to (B, D)."""
        raise NotImplementedError

    def before_each(self, items: Tensor, lengths: Sequence[int], *own: Tensor) -> Tensor:
        """Gives what `forward` would for all that comes before each of (N, D) items in sequences.

        They are end to end, the shortest first.
        """
        raise NotImplementedError


class Packed:
    """Sequences that lie end to end, the shortest first.

    Attributes:
        places: (N,), each event's in its sequence.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        counts = torch.tensor(lengths)
        starts = (counts.cumsum(0) - counts).repeat_interleave(counts)
        self.places = (torch.arange(len(starts)) - starts).to(device)
        growth = _GROWTH[device.type]
        alike = itertools.groupby(lengths, lambda length: int(math.log(length, growth)))
        groups = [[*group] for _, group in alike]
        self._masks = [torch.arange(one[-1]) < torch.tensor(one)[:, None] for one in groups]
        self._spots = [mask.flatten().nonzero().squeeze(1).to(device) for mask in self._masks]

    def padded(self, mix: Mix, events: Tensor) -> Tensor:
        """Applies a causal map of (B, L, ...) sequences to (N, ...) events, with little padding."""
        parts, groups = [], torch.split(events, [*map(len, self._spots)])
        for x, mask, real in zip(groups, self._masks, self._spots, strict=True):
            grid = x.new_zeros(mask.numel(), x.shape[1]).index_copy_(0, real, x)
            parts.append(mix(grid.view(*mask.shape, -1)).flatten(0, 1).index_select(0, real))
        return torch.cat(parts)
