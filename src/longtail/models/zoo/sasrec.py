"""SASRec (Kang and McAuley, 2018): causal self-attention over a user's items, for the next one."""

import functools
from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn
from torch.nn import functional

from longtail.errors import InvalidValueError
from longtail.models.base import Count, NetOptions, Network, Share, Width
from longtail.models.layers import Dropout, Sum
from longtail.models.schema import Inputs, Schema
from longtail.models.sequences import Mix, NextItemNetwork, Packed
from longtail.settings import Kept


class SASRecOptions(NetOptions):
    """The transformer's `blocks`, `heads` and `dropout`, which by default is fitted to the data.

    Attributes:
        positions: how many of a user's first items in a history have a position of their own.
        negatives: how many of the catalogue's items join a step's softmax, beside its own.
    """

    wants_statistics = False

    name: Literal["sasrec"] = "sasrec"
    blocks: Count = 2
    heads: Count = 1
    positions: Width = 200
    dropout: Kept[Share | None] = None
    negatives: NonNegativeInt = 1024

    def build(self, schema: Schema) -> Network:
        if schema.dim % self.heads:
            raise InvalidValueError(f"model.heads must divide tables.dim, which is {schema.dim}")
        return SASRec(schema, self)


class Block(nn.Module):
    """x += Dropout(Attention(LN(x))); x += Dropout(MLP(LN(x)))."""

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.feed_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.project, self.merge = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.feed = nn.Sequential(nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim))
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, attend: Mix) -> Tensor:
        x = x + self.dropout(self.merge(attend(self.project(self.attention_norm(x)))))
        out: Tensor = x + self.dropout(self.feed(self.feed_norm(x)))
        return out


class SASRec(NextItemNetwork):
    """score = <the transformer's output after the user's last item, the candidate's vector>.

    A sequence begins with a learned vector, so that its first item is predicted too.
    """

    def __init__(self, schema: Schema, options: SASRecOptions) -> None:
        super().__init__(schema)
        dim, dropout = schema.dim, 0.2 if options.dropout is None else options.dropout
        self.item = Sum(schema.number_cells(), dim)
        self.positions = nn.Parameter(0.01 * torch.randn(options.positions + 1, dim))
        self.first_norm, self.last_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.blocks = nn.ModuleList(Block(dim, dropout) for _ in range(options.blocks))
        self.dropout, self._heads = Dropout(dropout), options.heads

    def items(self, inputs: Inputs) -> Tensor:
        vectors: Tensor = self.item(inputs.embeddings, inputs.numbers)
        return vectors

    def forward(self, items: Tensor, lengths: Tensor, *own: Tensor) -> Tensor:
        tokens = functional.pad(items, (0, 0, 1, 0))
        places = torch.arange(tokens.shape[1], device=tokens.device)
        outputs = self._run(tokens, places, self._attend)
        return (outputs * (places == lengths[:, None])[:, :, None]).sum(1)

    def before_each(self, items: Tensor, lengths: Sequence[int], *own: Tensor) -> Tensor:
        packed = Packed(lengths, items.device)
        tokens = items.roll(1, 0) * (packed.places > 0)[:, None]
        return self._run(tokens, packed.places, functools.partial(packed.padded, self._attend))

    def _run(self, tokens: Tensor, places: Tensor, attend: Mix) -> Tensor:
        positions = functional.embedding(places.clamp(max=len(self.positions) - 1), self.positions)
        x = self.dropout(self.first_norm(tokens + positions))
        for block in self.blocks:
            x = block(x, attend)
        out: Tensor = self.last_norm(x)
        return out

    def _attend(self, projected: Tensor) -> Tensor:
        """Maps (B, L, 3 * D) queries, keys and values to (B, L, D)."""
        parts = torch.unflatten(projected, 2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(
            parts[0], parts[1], parts[2], is_causal=True
        )
        return mixed.transpose(1, 2).flatten(2)
