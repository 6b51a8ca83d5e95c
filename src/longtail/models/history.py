"""What the models on histories share. Each brings its own way to sum one up for a target."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, NamedTuple, Self

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor, nn

from longtail.data.features import FeatureSpec
from longtail.errors import InvalidValueError
from longtail.graph.lazy import events_at, longest_of
from longtail.models.base import NetOptions, Network, Share, Wants, Widths
from longtail.models.layers import BatchNorm, ByName, mlp_with
from longtail.models.roles import History, check_histories, infer_histories
from longtail.models.schema import Inputs, Schema, Task
from longtail.settings import Completed

_Histories = Annotated[
    tuple[Annotated[History, Field(min_length=1)], ...],
    Field(min_length=1),
    BeforeValidator(lambda given: [given] if isinstance(given, dict) else given),
]


class HistoryOptions(NetOptions):
    """The histories, inferred if left out, and the MLP's hidden widths and dropout."""

    histories: Completed[_Histories | None] = None
    hidden: Widths = (256, 128)
    dropout: Share = 0.3

    def resolved(self, spec: FeatureSpec, tasks: Sequence[Task]) -> Self:
        histories = self.histories or infer_histories(spec, self.name)
        check_histories(histories, spec)
        return self.model_copy(update={"histories": histories})

    def unresolved(self, spec: FeatureSpec) -> Self:
        with contextlib.suppress(InvalidValueError):
            if self.histories == infer_histories(spec, self.name):
                return self.model_copy(update={"histories": None})
        return self

    def roles(self) -> list[str]:
        return [
            f"history: {', '.join(history)}; its target: {', '.join(history.values())}"
            for history in self.histories or ()
        ]

    def wants(self, spec: FeatureSpec) -> Wants:
        lists = [name for history in self.histories or () for name in history]
        return Wants([name for name in spec.keyed if name not in lists], sequences=lists)


class Behaviours(NamedTuple):
    """One history. The vectors of its lists are joined to a width of E, as are their targets'.

    Attributes:
        lists: each (B, L, D), oldest first.
        real: (B, L) bool, false for the padding at the end.
        target: (B, E).
    """

    lists: Sequence[Tensor]
    real: Tensor
    target: Tensor

    def events(self) -> Tensor:
        """Joins the lists, as (B, L, E)."""
        return torch.cat(list(self.lists), dim=2)

    def real_events(self) -> tuple[Tensor, Tensor]:
        """Returns the (N, E) events that are no padding, and their places among the B * L."""
        places = self.real.flatten().nonzero().squeeze(1)
        return torch.cat([events_at(one, places) for one in self.lists], dim=1), places


class HistoryNetwork(Network):
    """logit = MLP(BN(e_1, ..., e_F, numbers, the summary of each history)).

    Args:
        reader: makes the module that sums up a history, from E. Its `outputs` is the summary's
            width.
    """

    def __init__(
        self,
        schema: Schema,
        options: HistoryOptions,
        reader: Callable[[int], "HistoryEncoder"],
        activation: Callable[[int], nn.Module],
    ) -> None:
        super().__init__(schema)
        assert options.histories
        self._histories = options.histories
        readers = {"+".join(one): reader(len(one) * schema.dim) for one in options.histories}
        self.readers = ByName(readers.items())
        joined = schema.flat + [(n, i) for n, one in readers.items() for i in range(one.outputs)]
        self.norm = BatchNorm(joined)
        self.head = mlp_with(activation, joined, options.hidden, schema.labels, options.dropout)

    def forward(self, inputs: Inputs) -> Tensor | tuple[object, ...]:
        """(B, T) logits."""
        return self.judge(inputs, [reader(history) for reader, history in self.histories(inputs)])

    def histories(self, inputs: Inputs) -> Iterator[tuple[nn.Module, Behaviours]]:
        """Yields each history of the inputs, with the module that reads it."""
        for reader, history in zip(self.readers, self._histories, strict=True):
            lists = [self.schema.sequences.index(name) for name in history]
            targets = [self.schema.fields.index(name) for name in history.values()]
            events = [inputs.sequences[i] for i in lists]
            lengths = torch.stack([inputs.lengths[i] for i in lists], dim=1).amax(1, keepdim=True)
            real = torch.arange(longest_of(events[0]), device=lengths.device) < lengths
            target = torch.cat([inputs.embeddings[:, i] for i in targets], dim=1)
            yield reader, Behaviours(events, real, target)

    def judge(self, inputs: Inputs, summaries: list[Tensor]) -> Tensor:
        """Computes (B, T) logits from the other features and the histories' summaries."""
        logits: Tensor = self.head(self.norm(torch.cat([inputs.flat(), *summaries], dim=1)))
        return logits


class HistoryEncoder(nn.Module):
    """Maps `Behaviours` to a summary, (B, outputs)."""

    outputs: int


def masked_softmax(scores: Tensor, real: Tensor) -> Tensor:
    """Turns scores into (B, L) float32 weights that sum to 1 over the real events, or 0 if none."""
    return scores.float().masked_fill(~real, -1e30).softmax(1) * real
