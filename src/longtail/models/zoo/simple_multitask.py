"""The plainest way to learn several labels: shared embeddings, and an MLP for each label."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from longtail.models.base import NetOptions, Network, Share, Widths
from longtail.models.layers import ByName, Size, mlp
from longtail.models.schema import Inputs, Schema


class SimpleMultiTaskOptions(NetOptions):
    """The hidden widths of each label's tower, and the dropout after each."""

    name: Literal["simple_multitask"] = "simple_multitask"
    tower: Widths = (128, 64)
    dropout: Share = 0.3

    def build(self, schema: Schema) -> Network:
        return SimpleMultiTask(schema, self)


class TaskTowers(ByName):
    """An MLP for each label. Maps an input for each of them to (B, T) logits."""

    def __init__(self, schema: Schema, inputs: Size, hidden: Sequence[int], dropout: float) -> None:
        super().__init__(
            (name, mlp(inputs, hidden, [name], dropout=dropout)) for name in schema.labels
        )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return torch.cat([tower(x) for tower, x in zip(self, inputs, strict=True)], dim=1)


class SimpleMultiTask(Network):
    """logit_k = tower_k(e_1, ..., e_F, numbers)."""

    def __init__(self, schema: Schema, options: SimpleMultiTaskOptions) -> None:
        super().__init__(schema)
        self.heads = TaskTowers(schema, schema.flat, options.tower, options.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, T) logits."""
        logits: Tensor = self.heads([inputs.flat()] * len(self.schema.tasks))
        return logits
