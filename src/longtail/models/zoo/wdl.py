"""Wide & Deep (Cheng et al., 2016): a linear model and an MLP, trained jointly."""

from typing import Literal

from torch import Tensor

from longtail.data.features import Cross, FeatureSpec
from longtail.models.base import NetOptions, Network, Share, Wants, Widths
from longtail.models.layers import mlp
from longtail.models.schema import Inputs, Schema


class WDLOptions(NetOptions):
    """The widths of the MLP's hidden layers, and the dropout after each."""

    name: Literal["wdl"] = "wdl"
    hidden: Widths = (256, 128)
    dropout: Share = 0.3

    def wants(self, spec: FeatureSpec) -> Wants:
        """Gives crosses to the wide part alone, unless the deep one would be left with nothing."""
        deep = [name for name in spec.keyed if not isinstance(spec.features[name], Cross)]
        return Wants(fields=deep if deep or spec.width else spec.keyed, wide=spec.keyed)

    def build(self, schema: Schema) -> Network:
        return WDL(schema, self)


class WDL(Network):
    """logit = sum_i w_i + MLP(e_1, ..., e_F, numbers), the paper's equation 3."""

    def __init__(self, schema: Schema, options: WDLOptions) -> None:
        super().__init__(schema)
        self.deep = mlp(schema.flat, options.hidden, schema.labels, dropout=options.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, T) logits."""
        deep: Tensor = self.deep(inputs.flat())
        return inputs.wide.sum(1) + deep
