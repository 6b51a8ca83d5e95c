"""DSSM (Huang et al., 2013): a tower each for the user and the item, compared by their cosine."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
from pydantic import BeforeValidator, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import normalize

from longtail.data.context.spec import HISTORY
from longtail.data.features import FeatureSpec
from longtail.errors import InvalidValueError
from longtail.models.base import NetOptions, Network, Share, Width, weighted_mean
from longtail.models.layers import Dropout, Sum, mlp, name_axis
from longtail.models.roles import infer_sides
from longtail.models.schema import Inputs, Schema, Task
from longtail.models.sequences import NextItemNetwork, Packed
from longtail.settings import Completed, Kept

_AGES = 200  # Older items of a history share the last weight.
_Side = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class DSSMOptions(NetOptions):
    """The features of each side, inferred if left out, and the shape of both towers.

    Attributes:
        hidden: with none, a side's vector is the sum of its rows, and is not made a unit one. Over
            two ids, that is matrix factorisation.
        vector_dim: the width of the vectors that are compared. With no `hidden` layers or no label,
            it is the tables'.
        negatives: `labels` learns each row's label. `in_batch` learns to pick the item of each
            positive row from all the items of its batch, and is chosen if all rows are positive.
        correct: whether in-batch negatives are corrected for popularity and accidental hits.
        gamma: what multiplies the vectors' product. With `labels` it is learned from there.
    """

    wants_statistics = False

    name: Literal["dssm"] = "dssm"
    user: Completed[_Side | None] = None
    item: Completed[_Side | None] = None
    hidden: tuple[Width, ...] = (256, 128)
    vector_dim: Completed[Width] = 64
    dropout: Share = 0.1
    negatives: Kept[Literal["labels", "in_batch"]] = "labels"
    correct: Kept[bool] = True
    gamma: PositiveFloat = 5.0

    def resolved(self, spec: FeatureSpec, tasks: Sequence[Task]) -> Self:
        if not tasks:  # The sides of a model of events follow from its joins.
            return self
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
        return DSSM(schema, self) if schema.tasks else NextItemDSSM(schema, self)


class DSSMOutputs(NamedTuple):
    """(B, T) logits, and each side's (B, K) vectors."""

    logits: Tensor
    user: Tensor
    item: Tensor


class Tower(nn.Module):
    """Maps one side's (B, f, D) embeddings and (B, n) numbers to (B, K) float32 vectors.

    Args:
        history: whether the embeddings have one more, for a user's history.

    Attributes:
        features: the names of its features.
        fields: the f places in `Inputs.embeddings` that it reads.
        numbers: the n places in `Inputs.numbers`.
    """

    def __init__(
        self, schema: Schema, features: Sequence[str], options: DSSMOptions, history: bool = False
    ) -> None:
        super().__init__()
        self.features = tuple(features)
        self.fields = [i for i, name in enumerate(schema.fields) if name in features]
        self.numbers = [i for i, name in enumerate(schema.numbers) if name in features]
        numbers = [cell for i, cell in enumerate(schema.number_cells()) if i in self.numbers]
        columns = schema.cells([*(schema.fields[i] for i in self.fields), *[HISTORY] * history])
        self.layers = (
            mlp(columns + numbers, options.hidden, options.vector_dim, dropout=options.dropout)
            if options.hidden
            else Sum(numbers, schema.dim)
        )

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        if isinstance(self.layers, Sum):
            return self.layers.forward(embeddings, numbers).float()
        return normalize(self.layers(torch.cat([embeddings.flatten(1), numbers], dim=1)).float())

    def picked(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Picks this tower's embeddings and numbers from the inputs of both sides."""
        return _pick(inputs.embeddings, self.fields), _pick(inputs.numbers, self.numbers)

    def read(self, inputs: Inputs) -> Tensor:
        """Computes this tower's vectors from the inputs of both sides."""
        vectors: Tensor = self(*self.picked(inputs))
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
        return in_batch_loss(self._gamma * outputs.user @ outputs.item.T, labels, weights)

    def _compare(self, user: Tensor, item: Tensor) -> Tensor:
        cosine = (user * item).sum(1, keepdim=True)
        return self._gamma * cosine if self._in_batch else self.log_gamma.exp() * cosine + self.bias


def in_batch_loss(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Averages, from (B, B) logits, how badly each positive row picks its own item."""
    return weighted_mean(-labels[:, 0] * logits.log_softmax(1).diagonal(), weights)


class NextItemDSSM(NextItemNetwork):
    """score = gamma * <user, item>, for events with no label.

    To the user's tower, the history is one more field: the direction of the sum of its items'
    vectors, each with a learned weight for how many have come since.
    """

    def __init__(self, schema: Schema, options: DSSMOptions) -> None:
        super().__init__(schema)
        self._gamma, self._has_history = options.gamma, HISTORY in (options.user or ())
        self.user = Tower(schema, options.user or (), options, self._has_history)
        self.item = Tower(schema, options.item or (), options)
        self.log_weights = nn.Parameter(-torch.arange(1.0, _AGES + 1).log())
        self.dropout = Dropout(options.dropout)

    def items(self, inputs: Inputs) -> Tensor:
        return self._through(self.item, *self.item.picked(inputs))

    def own(self, inputs: Inputs) -> tuple[Tensor, ...]:
        return self.user.picked(inputs)

    def forward(self, items: Tensor, lengths: Tensor, *own: Tensor) -> Tensor:
        return self._users((self._weights(lengths, items)[:, :, None] * items).sum(1), own)

    def before_each(self, items: Tensor, lengths: Sequence[int], *own: Tensor) -> Tensor:
        def pooled(grid: Tensor) -> Tensor:
            return self._weights(torch.arange(grid.shape[1], device=grid.device), grid) @ grid

        counts = torch.tensor(lengths, device=items.device)
        if self._has_history:
            items = Packed(lengths, items.device).padded(pooled, self.dropout(items))
        return self._users(items, [one.repeat_interleave(counts, 0) for one in own])

    def _weights(self, lengths: Tensor, items: Tensor) -> Tensor:
        """Gives the (B, L) weights of histories that are the first so many of (..., L, D) items."""
        ages = lengths[:, None] - 1 - torch.arange(items.shape[1], device=items.device)
        weights = self.log_weights.exp().index_select(0, ages.clamp(0, _AGES - 1).flatten())
        return weights.view_as(ages) * (ages >= 0)

    def _users(self, history: Tensor, own: Sequence[Tensor]) -> Tensor:
        # Items with no rows sum to zeros, where the gradient of a direction is immense.
        direction = normalize(history) * (history.abs().amax(1, keepdim=True) > 0)
        fields = [*own[:1], *[direction[:, None]] * self._has_history]
        numbers = own[1] if own else history[:, :0]
        return self._gamma * self._through(self.user, torch.cat(fields, 1), numbers)

    def _through(self, tower: Tower, *inputs: Tensor) -> Tensor:
        if self.training and len(inputs[0]) == 1:  # Batch norm needs two rows.
            return tower.forward(*(torch.cat([one, one]) for one in inputs))[:1]
        return tower.forward(*inputs)
