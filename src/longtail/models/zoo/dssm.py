"""DSSM (Huang et al., 2013): a tower each for the user and the item, compared by their cosine."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
from pydantic import BeforeValidator, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import normalize

from longtail.data.features import FeatureSpec
from longtail.errors import InvalidValueError
from longtail.models.base import NetOptions, Network, Share, Width, Widths, weighted_mean
from longtail.models.layers import mlp, name_axis
from longtail.models.roles import infer_sides
from longtail.models.schema import Inputs, Schema, Task
from longtail.settings import Completed

_Side = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class DSSMOptions(NetOptions):
    """The features of each side, inferred if left out, and the shape of both towers.

    Attributes:
        vector_dim: the width of the vectors that are compared.
        negatives: `labels` learns each row's label. `in_batch` learns to pick the item of each
            positive row from all the items of its batch.
        gamma: what multiplies the cosine. With `labels` it is learned from there.
    """

    wants_statistics = False

    name: Literal["dssm"] = "dssm"
    user: Completed[_Side | None] = None
    item: Completed[_Side | None] = None
    hidden: Widths = (256, 128)
    vector_dim: Width = 64
    dropout: Share = 0.1
    negatives: Literal["labels", "in_batch"] = "labels"
    gamma: PositiveFloat = 5.0

    def resolved(self, spec: FeatureSpec, tasks: Sequence[Task]) -> Self:
        if self.negatives == "in_batch" and (len(tasks) != 1 or tasks[0].regression):
            raise InvalidValueError(
                "model.negatives='in_batch' needs one binary label, which marks the positive rows; "
                "give just that one, or set model.negatives='labels'"
            )
        user, item = infer_sides(spec, self.user, self.item)
        return self.model_copy(update={"user": user, "item": item})

    def unresolved(self, spec: FeatureSpec) -> Self:
        with contextlib.suppress(InvalidValueError):
            if (self.user, self.item) == infer_sides(spec, None, None):
                return self.model_copy(update={"user": None, "item": None})
        return self.model_copy(update={"user": None})

    def roles(self) -> list[str]:
        sides = {"user": self.user, "item": self.item}
        return [f"{side} tower: {', '.join(names or ())}" for side, names in sides.items()]

    def build(self, schema: Schema) -> Network:
        return DSSM(schema, self)


class DSSMOutputs(NamedTuple):
    """(B, T) logits, and each side's (B, K) unit vectors."""

    logits: Tensor
    user: Tensor
    item: Tensor


class Tower(nn.Module):
    """Maps one side's (B, f, D) embeddings and (B, n) numbers to (B, K) float32 unit vectors.

    Attributes:
        features: the names of its features.
        fields: the f places in `Inputs.embeddings` that it reads.
        numbers: the n places in `Inputs.numbers`.
    """

    def __init__(self, schema: Schema, features: Sequence[str], options: DSSMOptions) -> None:
        super().__init__()
        self.features = tuple(features)
        self.fields = [i for i, name in enumerate(schema.fields) if name in features]
        self.numbers = [i for i, name in enumerate(schema.numbers) if name in features]
        numbers = schema.number_cells()
        columns = schema.cells(schema.fields[i] for i in self.fields)
        columns += [numbers[i] for i in self.numbers]
        self.layers = mlp(columns, options.hidden, options.vector_dim, dropout=options.dropout)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        return normalize(self.layers(torch.cat([embeddings.flatten(1), numbers], dim=1)).float())

    def read(self, inputs: Inputs) -> Tensor:
        """Computes this tower's vectors from the inputs of both sides."""
        vectors: Tensor = self(
            _pick(inputs.embeddings, self.fields), _pick(inputs.numbers, self.numbers)
        )
        return vectors


def _pick(x: Tensor, places: list[int]) -> Tensor:
    return x.index_select(1, torch.tensor(places, device=x.device)) if places else x[:, :0]


class DSSM(Network):
    """logit = gamma * cos(user, item) + b.

    With in-batch negatives there is no b, and the loss of a positive row is the paper's equation
    7: -log softmax(gamma * cos(its user, each item of the batch)) at its own item.
    """

    def __init__(self, schema: Schema, options: DSSMOptions) -> None:
        super().__init__(schema)
        self.user = Tower(schema, options.user or (), options)
        self.item = Tower(schema, options.item or (), options)
        self._gamma, self._in_batch = options.gamma, options.negatives == "in_batch"
        if not self._in_batch:
            self.log_gamma = nn.Parameter(torch.full([len(schema.tasks)], math.log(options.gamma)))
            self.bias = nn.Parameter(torch.zeros(len(schema.tasks)))
            name_axis(self, ["log_gamma", "bias"], 0, schema.labels)

    @property
    def _towers(self) -> Mapping[str, Tower]:
        return {"user": self.user, "item": self.item}

    def forward(self, inputs: Inputs) -> DSSMOutputs:
        user, item = self.user.read(inputs), self.item.read(inputs)
        return DSSMOutputs(self._compare(user, item), user, item)

    def match(self, user: Tensor, item: Tensor) -> Tensor:
        """Scores towers' vectors as (B, T), as `_logits` would. Either side may be a single row."""
        return self._logits(self._compare(user, item))

    def loss(self, outputs: Any, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        if not self._in_batch:
            return super().loss(outputs, labels, weights)
        logits = self._gamma * outputs.user @ outputs.item.T
        return weighted_mean(-labels[:, 0] * logits.log_softmax(1).diagonal(), weights)

    def _compare(self, user: Tensor, item: Tensor) -> Tensor:
        cosine = (user * item).sum(1, keepdim=True)
        return self._gamma * cosine if self._in_batch else self.log_gamma.exp() * cosine + self.bias
