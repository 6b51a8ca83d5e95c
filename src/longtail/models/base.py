"""What all dense networks share: their settings, their loss, and how outputs become scores."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from longtail.data.features import FeatureSpec
from longtail.models.layers import name_axis, named_axes
from longtail.models.numeric_options import NumericOptions
from longtail.models.schema import Inputs, Schema, Task
from longtail.settings import Settings

if TYPE_CHECKING:
    from longtail.models.zoo.dssm import Tower

Width = Annotated[int, Field(ge=1, le=16_384)]
Widths = Annotated[tuple[Width, ...], Field(min_length=1)]
Count = Annotated[int, Field(ge=1, le=64)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Network(nn.Module):
    """The base class of dense networks, which map `Inputs` to (B, T) logits.

    A network may instead return a NamedTuple of (B, ...) tensors with `logits` first.

    Rows may affect each other only through `nn.BatchNorm1d` and in `loss`, and `loss` has no
    parameters. That is what lets micro-batches give the update of the whole batch.
    """

    # Users subclass it, and torch would let a method here silently hide their layer of that name.
    # So all but `loss` and `schema` start with an underscore, though the trainer calls them.

    _regression: Tensor
    _mean: Tensor
    _std: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema = schema
        self._all_binary = not any(task.regression for task in schema.tasks)
        constants = {
            "_regression": [task.regression for task in schema.tasks],
            "_mean": [float(task.mean) if task.regression else 0.0 for task in schema.tasks],
            "_std": [float(task.std) if task.regression else 1.0 for task in schema.tasks],
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)
        if any(task.tempered for task in schema.tasks) and type(self).loss is Network.loss:
            self.register_buffer("_sharpness", torch.ones(len(schema.tasks)))
            name_axis(self, ["_sharpness"], 0, schema.labels)

    @property
    def _towers(self) -> Mapping[str, "Tower"]:
        """The `user` and `item` towers of a network that has them."""
        return {}

    @property
    def _device(self) -> torch.device:
        """Where its inputs must be."""
        return self._mean.device

    def _start_at(self, rates: Mapping[str, float]) -> None:
        """Move a fresh network's biases, so that these labels' scores are about their rates.

        From even odds it takes thousands of steps to reach a rate of 1%. A small run ends sooner,
        and meanwhile its rows learn only how often they were seen.
        """
        for label, rate in rates.items():
            own = self._biases(label)
            for bias in own:
                bias.add_(math.log(rate / (1 - rate)) / len(own))

    def _shift(self, shifts: Iterable[float]) -> None:
        """Add to each label's logit. Without a bias that is named for it, the last one will do."""
        tasks = self.schema.tasks
        fitting = (
            p for n, p in self.named_parameters() if n.endswith("bias") and p.shape == (len(tasks),)
        )
        last = list(fitting)[-1:]
        if (sharpness := getattr(self, "_sharpness", None)) is not None:
            shifts = map(operator.truediv, shifts, sharpness.tolist())
        for position, (task, shift) in enumerate(zip(tasks, shifts, strict=True)):
            own = self._biases(task.name) or [bias.data[position] for bias in last]
            for bias in own:
                bias.add_(float(shift) / len(own))

    def _biases(self, label: str) -> list[Tensor]:
        """Finds a label's biases, by the name along their axis. Several add up to its logit."""
        axes = named_axes(self)
        return [
            bias.data[list(axis.names).index(label)]
            for name, bias in self.named_parameters()
            if name.rpartition(".")[2] == "bias"
            for axis in axes.get(name, ())
            if label in axis.names
        ]

    def loss(self, outputs: Any, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """Returns the mean over rows and tasks of cross-entropy, or standardised squared error.

        Args:
            labels: (B, T) float32.
            weights: (B,), each of which multiplies its row's loss.
        """
        logits = self._first(outputs)
        losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
        if not self._all_binary:
            errors = logits - (labels - self._mean) / self._std
            losses = torch.where(self._regression, errors.square(), losses)
        return weighted_mean(losses.mean(1), weights)

    def _logits(self, outputs: Any) -> Tensor:
        """Returns (B, T) float32: a binary label's logit, or a regression value in its units."""
        logits = self._first(outputs)
        return logits if self._all_binary else logits * self._std + self._mean

    def _first(self, outputs: Any) -> Tensor:
        logits: Tensor = (outputs if isinstance(outputs, Tensor) else outputs[0]).float()
        sharpness: Tensor | None = getattr(self, "_sharpness", None)
        return logits if sharpness is None else logits * sharpness

    def _activate(self, logits: Tensor) -> Tensor:
        """Turns the binary labels' logits from `_logits` into probabilities."""
        probabilities = logits.sigmoid()
        return probabilities if self._all_binary else logits.where(self._regression, probabilities)

    def _scores(self, inputs: Inputs) -> Tensor:
        """Scores inputs as (B, T) float32: a binary label's probability, or a regression value."""
        return self._activate(self._logits(self(inputs)))


def weighted_mean(losses: Tensor, weights: Tensor | None) -> Tensor:
    """Averages weighted losses over B, not the weights' sum, so a row counts alike in any batch."""
    return (losses if weights is None else losses * weights).mean()


class Wants(NamedTuple):
    """The features that a network reads pooled, as first-order weights, and as sequences."""

    fields: Sequence[str]
    wide: Sequence[str] = ()
    sequences: Sequence[str] = ()


class NetOptions(Settings):
    """A network's settings: the `[model]` section of a run config."""

    wants_statistics: ClassVar[bool] = True  # Unless `tables.statistics` says otherwise.

    name: str
    numbers: NumericOptions | None = None

    def resolved(self, spec: FeatureSpec, tasks: Sequence[Task]) -> Self:
        """Returns the options with open roles filled in. Raises if the data does not suit them."""
        return self

    def unresolved(self, spec: FeatureSpec) -> Self:
        """Drops the roles that `resolved` would infer again, so that they follow other data."""
        return self

    def roles(self) -> list[str]:
        """Describes each role in a line, for display. The options must be resolved."""
        return []

    def wants(self, spec: FeatureSpec) -> Wants:
        """Says which features to look up, and how. The options must be resolved."""
        return Wants(spec.keyed)

    def build(self, schema: Schema) -> Network:
        """Builds a freshly initialised network. The options must be resolved."""
        raise NotImplementedError
