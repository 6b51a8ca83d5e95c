"""What a network is built from and fed with: names and looked-up tensors, never keys or tables."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

Names = list[Hashable]
"""What each position along an axis stands for. A warm start matches weights by these."""


class Inputs(NamedTuple):
    """A batch after the lookups. A `Schema` names the positions along each axis.

    Attributes:
        embeddings: (B, F, D), each field's pooled rows.
        wide: (B, W, T) first-order weights. W is 0 for a network that asks for none.
        numbers: (B, N), the numbers and the cells of vectors.
        sequences: each (B, L, D), oldest first, then zeros. All have the same L, of at least 1.
        lengths: each (B,) int64, for the sequence at the same place.
    """

    embeddings: Tensor
    wide: Tensor
    numbers: Tensor
    sequences: tuple[Tensor, ...] = ()
    lengths: tuple[Tensor, ...] = ()

    def flat(self) -> Tensor:
        """Joins the embeddings and then the numbers, as (B, F * D + N)."""
        return torch.cat([self.embeddings.flatten(1), self.numbers], dim=1)

    def to(self, device: torch.device | str) -> "Inputs":
        """Moves the inputs to another device. Gradients flow back to the tables."""
        pooled = (part.to(device) for part in (self.embeddings, self.wide, self.numbers))
        sequences = tuple(part.to(device) for part in self.sequences)
        lengths = tuple(part.to(device) for part in self.lengths)
        return Inputs._make([*pooled, sequences, lengths])


@dataclass(frozen=True)
class Task:
    """A label. A network learns a regression label as `(label - mean) / std`.

    A binary label may have a `rate`, its share of ones, at which its scores start. If it is
    `tempered`, a factor on its logit is kept, for calibration to set.
    """

    name: str
    regression: bool = False
    mean: float = 0.0
    std: float = 1.0
    rate: float | None = None
    tempered: bool = False


@dataclass(frozen=True, kw_only=True)
class Schema:
    """The features behind each part of `Inputs`, in order, and the T tasks.

    Attributes:
        dim: D.
        fields: the F features of `embeddings`.
        wide: the W features of `wide`.
        numbers: the feature of each of the N columns of `numbers`; a vector is named once a cell.
        sequences: the features of `sequences` and `lengths`.
    """

    dim: int
    tasks: tuple[Task, ...]
    fields: tuple[str, ...] = ()
    wide: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    sequences: tuple[str, ...] = ()
    # By feature: whatever must stay the same for weights that read it to keep their meaning.
    _key_meanings: Mapping[str, Hashable] = field(default_factory=dict, repr=False)
    _number_meanings: Mapping[str, Hashable] = field(default_factory=dict, repr=False)

    @property
    def labels(self) -> Names:
        """The names of the T outputs."""
        return [task.name for task in self.tasks]

    @property
    def flat(self) -> Names:
        """The names of the columns of `Inputs.flat()`."""
        return self.cells(self.fields) + self.number_cells()

    def cells(self, features: Iterable[str]) -> Names:
        """Names the D columns of each of these features."""
        meanings = self._key_meanings
        return [
            ("vector", name, meanings.get(name), i) for name in features for i in range(self.dim)
        ]

    def number_cells(self) -> Names:
        """The names of the columns of `Inputs.numbers`."""
        first = {name: i for i, name in reversed(list(enumerate(self.numbers)))}
        return [
            ("number", name, self._number_meanings.get(name), i - first[name])
            for i, name in enumerate(self.numbers)
        ]
