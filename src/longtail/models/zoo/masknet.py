"""MaskNet (Wang et al., 2021): layers whose input is multiplied by a mask made from the row."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from longtail.models.base import Count, NetOptions, Network, Share, Width, Widths
from longtail.models.layers import Dropout, Linear, Size, mlp, name_axis
from longtail.models.schema import Inputs, Schema


class MaskNetOptions(NetOptions):
    """`blocks` of `width` units, whose masks have a hidden layer of `mask_width`.

    `hidden` is the MLP on top of parallel blocks. Serial blocks need none.
    """

    name: Literal["masknet"] = "masknet"
    structure: Literal["parallel", "serial"] = "parallel"
    blocks: Count = 3
    width: Width = 64
    mask_width: Width = 128
    hidden: Widths = (128,)
    dropout: Share = 0.3

    def build(self, schema: Schema) -> Network:
        return MaskNet(schema, self)


class MaskBlock(nn.Module):
    """ReLU(LN(W (mask * x))), where mask = W_2 ReLU(W_1 v + b_1) + b_2 and v is the whole row."""

    def __init__(self, row: Size, inputs: Size, options: MaskNetOptions) -> None:
        super().__init__()
        self.aggregate = Linear(row, options.mask_width)
        self.project = Linear(options.mask_width, inputs)
        self.linear = Linear(inputs, options.width, bias=False)
        self.norm = nn.LayerNorm(options.width)
        self.dropout = Dropout(options.dropout)

    def forward(self, row: Tensor, x: Tensor) -> Tensor:
        mask = self.project(self.aggregate(row).relu())
        hidden: Tensor = self.dropout(self.norm(self.linear(mask * x)).relu())
        return hidden


class MaskNet(Network):
    """Blocks on the layer-normalised embeddings, side by side under an MLP or one on another.

    Each field has a layer norm of its own. The numbers are standardised already, and pass by it.
    """

    def __init__(self, schema: Schema, options: MaskNetOptions) -> None:
        super().__init__(schema)
        flat, self._serial = schema.flat, options.structure == "serial"
        self.gain = nn.Parameter(torch.ones(len(flat)))
        self.shift = nn.Parameter(torch.zeros(len(flat)))
        name_axis(self, ["gain", "shift"], 0, flat)
        self.blocks = nn.ModuleList(
            MaskBlock(flat, options.width if self._serial and number else flat, options)
            for number in range(options.blocks)
        )
        joined = options.width if self._serial else options.width * options.blocks
        hidden = () if self._serial else options.hidden
        self.head = mlp(joined, hidden, schema.labels, dropout=options.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, T) logits."""
        row, fields = inputs.flat(), inputs.embeddings
        if self.schema.fields:
            fields = layer_norm(fields, (self.schema.dim,))
        x = inputs._replace(embeddings=fields).flat() * self.gain + self.shift
        if self._serial:
            for block in self.blocks:
                x = block(row, x)
        else:
            x = torch.cat([block(row, x) for block in self.blocks], dim=1)
        logits: Tensor = self.head(x)
        return logits
