"""Deep Interest Network (Zhou et al., 2018): a history is pooled by relevance to the target."""

from typing import Literal, cast

import torch
from torch import Tensor, nn

from longtail.models.base import Network, Width
from longtail.models.history import (
    Behaviours,
    HistoryEncoder,
    HistoryNetwork,
    HistoryOptions,
    masked_softmax,
)
from longtail.models.layers import Dice
from longtail.models.schema import Schema
from longtail.torch_internals import is_exporting


class DINOptions(HistoryOptions):
    """DIN's settings. `attention` is the activation unit's hidden width.

    `softmax` normalises its weights, as the authors' code does. The paper leaves them as they are.
    """

    name: Literal["din"] = "din"
    attention: Width = 36
    softmax: bool = True

    def build(self, schema: Schema) -> Network:
        return HistoryNetwork(schema, self, lambda width: LocalActivation(width, self), Dice)


class LocalActivation(HistoryEncoder):
    """v = sum_j a(e_j, q) e_j for the target q, the paper's equation 3. It gives v and v * q.

    a is an MLP on e, q, e - q and e * q, which is how the authors' code forms the paper's
    "out product".
    """

    def __init__(self, width: int, options: DINOptions) -> None:
        super().__init__()
        self.outputs, self.softmax = 2 * width, options.softmax
        self.unit = nn.Sequential(
            nn.Linear(4 * width, options.attention),
            nn.PReLU(options.attention),
            nn.Linear(options.attention, 1, bias=not options.softmax),  # Softmax would cancel it.
        )

    def forward(self, history: Behaviours) -> Tensor:
        interest = self.interest(history)
        return torch.cat([interest, interest * history.target], dim=1)

    def interest(self, history: Behaviours) -> Tensor:
        """Returns v. Padding is most of a batch, so only an export, of fixed shapes, has it."""
        _, real, target = history
        if is_exporting():
            events = history.events()
            weights = self._weights(self._score_apart(events, target), real)
            return (weights.unsqueeze(1) @ events).squeeze(1)
        e, places = history.real_events()
        rows = places // real.shape[1]
        scores = self._score(e, target.index_select(0, rows))
        padded = scores.new_zeros(real.numel()).index_copy(0, places, scores).view_as(real)
        weights = self._weights(padded, real).flatten().index_select(0, places)
        return torch.zeros_like(target).index_add(0, rows, weights.unsqueeze(1) * e)

    def _weights(self, scores: Tensor, real: Tensor) -> Tensor:
        return masked_softmax(scores, real) if self.softmax else scores * real

    def _score(self, e: Tensor, q: Tensor) -> Tensor:
        scores: Tensor = self.unit(torch.cat([e, q, e - q, e * q], dim=1))
        return scores.squeeze(1)

    def _score_apart(self, events: Tensor, q: Tensor) -> Tensor:
        """Gives `_score` of (B, L, E) events as (B, L), with each target folded into the weights.

        So no event is repeated, and a server needs one copy of a history that all rows share.
        """
        first, activation, last = cast(tuple[nn.Linear, nn.PReLU, nn.Linear], self.unit)
        of_e, of_q, of_difference, of_product = first.weight.chunk(4, dim=1)
        weights = of_e + of_difference + of_product * q.unsqueeze(1)
        bias = nn.functional.linear(q, of_q - of_difference, first.bias).unsqueeze(2)
        hidden = weights @ events.transpose(1, 2) + bias
        linear = last.weight * activation.weight  # ONNX Runtime's own PReLU is slow.
        scores: Tensor = (linear @ hidden + (last.weight - linear) @ hidden.relu()).squeeze(1)
        return scores if last.bias is None else scores + last.bias
