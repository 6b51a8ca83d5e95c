"""Deep Interest Evolution Network (Zhou et al., 2019): two GRUs follow an interest over time."""

from typing import Any, Literal, NamedTuple

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import softplus

from longtail.models.base import Network, weighted_mean
from longtail.models.history import (
    Behaviours,
    HistoryEncoder,
    HistoryNetwork,
    HistoryOptions,
    masked_softmax,
)
from longtail.models.layers import Dice
from longtail.models.recurrence import GRU
from longtail.models.schema import Inputs, Schema


class DIENOptions(HistoryOptions):
    """DIEN's settings. `auxiliary_weight` is the paper's alpha."""

    name: Literal["dien"] = "dien"
    auxiliary_weight: NonNegativeFloat = 1.0

    def build(self, schema: Schema) -> Network:
        return DIEN(schema, self)


class Trace(NamedTuple):
    """A history's (B, L, E) interests h and events e, and (B,) lengths, for the auxiliary loss."""

    interests: Tensor
    events: Tensor
    lengths: Tensor


class DIENOutputs(NamedTuple):
    logits: Tensor
    traces: tuple[Trace, ...]


class InterestEvolution(HistoryEncoder):
    """h = GRU(e); a_t = softmax_t(h_t W q) for the target q; v = the last state of AUGRU(h, a).

    It gives v and v * q, and the trace.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.outputs = 2 * width
        self.extractor, self.evolver = GRU(width), GRU(width)
        self.attention = nn.Linear(width, width, bias=False)

    def forward(self, history: Behaviours) -> tuple[Tensor, Trace]:
        events, real, target = history.events(), history.real, history.target
        interests = self.extractor(events, real.float(), real)
        scores = (interests @ self.attention(target).unsqueeze(2)).squeeze(2)
        evolved = self.evolver(interests, masked_softmax(scores, real), real)
        lengths = real.sum(1)
        last = (lengths - 1).clamp(min=0).view(-1, 1, 1).expand(-1, 1, events.shape[2])
        final = evolved.gather(1, last).squeeze(1)
        return torch.cat([final, final * target], dim=1), Trace(interests, events, lengths)


class DIEN(HistoryNetwork):
    """loss = the labels' loss + alpha * the auxiliary loss of each history."""

    def __init__(self, schema: Schema, options: DIENOptions) -> None:
        super().__init__(schema, options, InterestEvolution, Dice)
        self._alpha = options.auxiliary_weight

    def forward(self, inputs: Inputs) -> DIENOutputs:
        read = [reader(history) for reader, history in self.histories(inputs)]
        summaries, traces = zip(*read, strict=True)
        return DIENOutputs(self.judge(inputs, list(summaries)), traces)

    def loss(self, outputs: Any, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        auxiliary = torch.stack([auxiliary_losses(*trace) for trace in outputs.traces]).sum(0)
        main = super().loss(outputs, labels, weights)
        return main + self._alpha * weighted_mean(auxiliary, weights)


def auxiliary_losses(interests: Tensor, events: Tensor, lengths: Tensor) -> Tensor:
    """(B,): the mean over t of -log sigmoid(h_t . e_{t+1}) - log(1 - sigmoid(h_t . n_{t+1})).

    The negative n is the event that lies half of the batch's events further on. So negatives
    follow the items' popularity, and take no lookup of their own. The paper's equation 7 sums over
    t; the mean, as in the authors' code, keeps long histories from drowning out the labels.
    """
    longest = events.shape[1]
    real = torch.arange(longest, device=events.device) < lengths.unsqueeze(1)
    places = real.flatten().nonzero().squeeze(1)
    h, e = (x.flatten(0, 1).index_select(0, places).float() for x in (interests, events))
    following, negatives = e.roll(-1, 0), e.roll(-1 - len(e) // 2, 0)
    terms = softplus(-(h * following).sum(1)) + softplus((h * negatives).sum(1))
    steps = lengths - 1
    padded = terms.new_zeros(real.numel()).index_copy(0, places, terms).view_as(real)
    followed = torch.arange(longest, device=events.device) < steps.unsqueeze(1)
    return (padded * followed).sum(1) / steps.clamp(min=1)
