"""Multi-gate Mixture-of-Experts (Ma et al., 2018): each label mixes shared experts its own way."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from longtail.models.base import Count, NetOptions, Network, Share, Widths
from longtail.models.layers import ByName, Linear, Size, mlp
from longtail.models.schema import Inputs, Schema
from longtail.models.zoo.simple_multitask import TaskTowers


class MMoEOptions(NetOptions):
    """How many `experts` there are, and the hidden widths of each and of each label's tower."""

    name: Literal["mmoe"] = "mmoe"
    experts: Count = 4
    expert: Widths = (64,)
    tower: Widths = (64,)
    dropout: Share = 0.3

    def build(self, schema: Schema) -> Network:
        return MMoE(schema, self)


class Experts(nn.Module):
    """`count` MLPs on one input. Their first layers are a single wide one, which is faster."""

    def __init__(self, inputs: Size, count: int, hidden: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.first = mlp(inputs, [count * hidden[0]], dropout=dropout)
        self.rest = nn.ModuleList(mlp(hidden[0], hidden[1:], dropout=dropout) for _ in range(count))

    def forward(self, x: Tensor) -> list[Tensor]:
        parts = self.first(x).chunk(len(self.rest), dim=1)
        return [rest(part) for rest, part in zip(self.rest, parts, strict=True)]


class ExpertGate(nn.Module):
    """sum_i softmax(W x)_i f_i, over the experts' outputs f_i."""

    def __init__(self, inputs: Size, experts: Size) -> None:
        super().__init__()
        self.linear = Linear(inputs, experts, bias=False)

    def forward(self, x: Tensor, outputs: list[Tensor]) -> Tensor:
        weights: Tensor = self.linear(x).softmax(1)
        return (weights.unsqueeze(2) * torch.stack(outputs, dim=1)).sum(1)


class MMoE(Network):
    """logit_k = tower_k(gate_k(x, the experts on x)), the paper's equations 6 to 8."""

    def __init__(self, schema: Schema, options: MMoEOptions) -> None:
        super().__init__(schema)
        self.experts = Experts(schema.flat, options.experts, options.expert, options.dropout)
        self.gates = ByName(
            (name, ExpertGate(schema.flat, options.experts)) for name in schema.labels
        )
        self.heads = TaskTowers(schema, options.expert[-1], options.tower, options.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, T) logits."""
        x = inputs.flat()
        outputs = self.experts(x)
        logits: Tensor = self.heads([gate(x, outputs) for gate in self.gates])
        return logits
