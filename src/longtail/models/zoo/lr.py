"""Logistic regression, or for a regression label linear regression."""

from typing import Literal

import torch
from torch import Tensor, nn

from longtail.data.features import FeatureSpec
from longtail.models.base import NetOptions, Network, Wants
from longtail.models.layers import name_axis
from longtail.models.schema import Inputs, Schema


class LROptions(NetOptions):
    """The options of `lr`, which has no settings of its own."""

    wants_statistics = False

    name: Literal["lr"] = "lr"

    def wants(self, spec: FeatureSpec) -> Wants:
        return Wants(fields=(), wide=spec.keyed)

    def build(self, schema: Schema) -> Network:
        return LR(schema)


class LR(Network):
    """logit = b + sum_i w_i + <v, numbers>. Like the w_i, b and v start at zero."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        shape = (len(schema.tasks), len(schema.numbers))
        self.weight = nn.Parameter(torch.zeros(shape)) if schema.numbers else None
        self.bias = nn.Parameter(torch.zeros(len(schema.tasks)))
        name_axis(self, ["weight"], 1, schema.number_cells(), feeds_in=True)
        name_axis(self, ["weight", "bias"], 0, schema.labels)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, T) logits."""
        logits = self.bias + inputs.wide.sum(1)
        return logits if self.weight is None else logits + inputs.numbers @ self.weight.T
