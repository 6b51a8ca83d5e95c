"""Entire Space Multi-Task Model (Ma et al., 2018): a conversion is a click, then a purchase."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor

from longtail.data.features import FeatureSpec
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.models.base import NetOptions, Network, Share, Widths
from longtail.models.schema import Inputs, Schema, Task
from longtail.models.zoo.simple_multitask import TaskTowers

_CONVERSIONS_TO_CHECK = 100


class ESMMOptions(NetOptions):
    """The hidden widths of both towers, and the dropout after each."""

    name: Literal["esmm"] = "esmm"
    tower: Widths = (128, 64)
    dropout: Share = 0.3

    def resolved(self, spec: FeatureSpec, tasks: Sequence[Task]) -> Self:
        if len(tasks) != 2 or any(task.regression for task in tasks):
            given = ", ".join(repr(t.name) + " (regression)" * t.regression for t in tasks)
            raise InvalidValueError(
                f"esmm needs two binary labels, and has {given}; name the click and then the "
                "conversion, as in --label click --label buy, or choose a model such as mmoe"
            )
        return self

    def build(self, schema: Schema) -> Network:
        return ESMM(schema, self)


class ESMM(Network):
    """pCTR = sigmoid(a) and pCVR = sigmoid(b), from a tower each; pCTCVR = pCTR * pCVR.

    The outputs are pCTR and pCTCVR. The loss is that of pCTR on the click y and that of pCTCVR on
    y & z, over all rows: the paper's equation 3.
    """

    def __init__(self, schema: Schema, options: ESMMOptions) -> None:
        super().__init__(schema)
        self.heads = TaskTowers(schema, schema.flat, options.tower, options.dropout)
        self._conversions = self._clicked = 0

    def _start_at(self, rates: Mapping[str, float]) -> None:
        """Starts the biases at the labels' rates. The second tower's is among the clicks."""
        click, both = (task.name for task in self.schema.tasks)
        given = {both: min(rates[both] / rates.get(click, 0.5), 0.99)} if both in rates else {}
        super()._start_at({**rates, **given})

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, 2) logits."""
        a, b = self.heads([inputs.flat()] * 2).float().unbind(1)
        # The odds against both are e^-a + e^-b + e^-(a+b). In this form, joint <= a when rounded.
        joint = -torch.stack([-a, -b, -a - b], dim=1).logsumexp(1)
        return torch.stack([a, joint], dim=1)

    def loss(self, outputs: Any, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        funnel = labels.cumprod(1)
        if self._conversions < _CONVERSIONS_TO_CHECK:
            self._check_order(int(labels[:, 1].sum()), int(funnel[:, 1].sum()))
        return super().loss(outputs, funnel, weights)

    def _check_order(self, conversions: int, clicked: int) -> None:
        self._conversions, self._clicked = self._conversions + conversions, self._clicked + clicked
        if self._conversions >= _CONVERSIONS_TO_CHECK and self._clicked < 0.8 * self._conversions:
            first, second = self.schema.labels
            warnings.warn(
                f"esmm takes {second!r} to happen only after {first!r}, but of the first "
                f"{self._conversions:,} rows with {second!r} just {self._clicked:,} have "
                f"{first!r}, and the others count as having neither; name the click first and "
                "the conversion second, or choose a model "
                "such as mmoe",
                LongtailWarning,
                stacklevel=2,
            )
