"""Behavior Sequence Transformer (Chen et al., 2019): self-attention over a history and a target."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from longtail.models.base import Count, Network, Width
from longtail.models.history import Behaviours, HistoryEncoder, HistoryNetwork, HistoryOptions
from longtail.models.layers import Dropout
from longtail.models.schema import Schema


class BSTOptions(HistoryOptions):
    """The transformer's `blocks` and `heads`. Events over `positions` back share a position."""

    name: Literal["bst"] = "bst"
    blocks: Count = 1
    heads: Count = 8
    positions: Width = 50

    def build(self, schema: Schema) -> Network:
        return HistoryNetwork(
            schema,
            self,
            lambda width: Transformer(width, schema.dim, self),
            lambda _: nn.LeakyReLU(),
        )


class TransformerBlock(nn.Module):
    """S = LN(E + Dropout(MultiHead(E))); F = LN(S + Dropout(LeakyReLU(S W_1 + b_1) W_2 + b_2))."""

    def __init__(self, width: int, options: BSTOptions) -> None:
        super().__init__()
        self._heads, self._size = options.heads, math.ceil(width / options.heads)
        inner = self._heads * self._size
        self.query, self.key, self.value = (nn.Linear(width, inner, bias=False) for _ in range(3))
        self.merge = nn.Linear(inner, width, bias=False)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.LeakyReLU(), nn.Linear(4 * width, width)
        )
        self.attended_norm, self.fed_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attended_dropout, self.fed_dropout = Dropout(options.dropout), Dropout(options.dropout)

    def forward(self, asking: Tensor, tokens: Tensor, real: Tensor) -> Tensor:
        """Returns the outputs at the (B, Q, W) tokens `asking`, of (B, L, W) with a (B, L) mask.

        q . (W_k e) is taken as (W_k^T q) . e, and W_v comes after the weighted sum. So when only
        the target asks, no other token is projected.
        """
        shape = (self._heads, self._size)
        key, value = (torch.unflatten(one.weight, 0, shape) for one in (self.key, self.value))
        probes = torch.einsum("bqhs,hsw->bqhw", torch.unflatten(self.query(asking), 2, shape), key)
        scores = (probes.flatten(1, 2) @ tokens.transpose(1, 2)).float() / math.sqrt(self._size)
        weights = scores.masked_fill(~real.unsqueeze(1), -math.inf).softmax(2)
        mixed = torch.unflatten(weights @ tokens, 1, (-1, self._heads))
        attended = self.merge(torch.einsum("bqhw,hsw->bqhs", mixed, value).flatten(2))
        s = self.attended_norm(asking + self.attended_dropout(attended))
        output: Tensor = self.fed_norm(s + self.fed_dropout(self.feed(s)))
        return output


class Transformer(HistoryEncoder):
    """Sums up a history as the last transformer block's output at the target.

    A token is an event's vectors joined with that of its position. The paper's position is the
    time before the target; a list has no times, so here it is the number of steps.
    """

    def __init__(self, width: int, dim: int, options: BSTOptions) -> None:
        super().__init__()
        self.outputs = width + dim
        self.positions = nn.Embedding(options.positions + 1, dim)
        nn.init.normal_(self.positions.weight, std=0.01)
        self.blocks = nn.ModuleList(
            TransformerBlock(self.outputs, options) for _ in range(options.blocks)
        )

    def forward(self, history: Behaviours) -> Tensor:
        events, real, target = history.events(), history.real, history.target
        back = real.sum(1, keepdim=True) - torch.arange(real.shape[1], device=real.device)
        back = nn.functional.pad(back, (1, 0)).clamp(0, self.positions.num_embeddings - 1)
        vectors = torch.cat([target.unsqueeze(1), events], dim=1)
        tokens = torch.cat([vectors, self.positions(back)], dim=2) * math.sqrt(self.outputs)
        real = torch.cat([torch.ones_like(real[:, :1]), real], dim=1)
        *earlier, last = self.blocks
        for block in earlier:
            tokens = block(tokens, tokens, real)
        summary: Tensor = last(tokens[:, :1], tokens, real)
        return summary.squeeze(1)
