"""Deep Bayesian Multi-Target Learning (Wang et al., 2019): later labels build on earlier ones."""

from collections.abc import Sequence
from typing import Literal, Self

import torch
from torch import Tensor

from longtail.data.features import FeatureSpec
from longtail.errors import InvalidValueError
from longtail.models.base import NetOptions, Network, Share, Widths
from longtail.models.layers import ByName, mlp
from longtail.models.schema import Inputs, Schema, Task
from longtail.models.zoo.simple_multitask import TaskTowers


class DBMTLOptions(NetOptions):
    """The hidden widths of the three stages.

    `parents` lists the labels that a label depends on. By default they are all those before it.
    """

    name: Literal["dbmtl"] = "dbmtl"
    parents: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    shared: Widths = (256,)
    tower: Widths = (64,)
    relation: Widths = (32,)
    dropout: Share = 0.3

    def resolved(self, spec: FeatureSpec, tasks: Sequence[Task]) -> Self:
        labels = [task.name for task in tasks]
        for label, parents in self.parents.items():
            if label not in labels or not set(parents) <= set(labels[: labels.index(label)]):
                raise InvalidValueError(
                    f"model.parents makes {label!r} depend on {list(parents)}, but the labels are "
                    f"{labels}; all must be labels, and each must come after its parents"
                )
        return self

    def build(self, schema: Schema) -> Network:
        return DBMTL(schema, self)


class DBMTL(Network):
    """P(l, m | x) = P(l | x) P(m | l, x), and so on for more labels.

    r_k = relation_k(tower_k(shared(x)), r_j for each parent j of k); logit_k = linear_k(r_k).
    """

    def __init__(self, schema: Schema, options: DBMTLOptions) -> None:
        super().__init__(schema)
        labels, dropout = [task.name for task in schema.tasks], options.dropout
        parents = {name: options.parents.get(name, labels[:i]) for i, name in enumerate(labels)}
        self._parents = [[labels.index(one) for one in own] for own in parents.values()]
        self.shared = mlp(schema.flat, options.shared, dropout=dropout)
        self.specific = ByName(
            (name, mlp(options.shared[-1], options.tower, dropout=dropout)) for name in labels
        )
        own, each = range(options.tower[-1]), range(options.relation[-1])
        self.relations = ByName(
            (name, mlp([*own, *((one, i) for one in others for i in each)], options.relation))
            for name, others in parents.items()
        )
        self.heads = TaskTowers(schema, options.relation[-1], (), 0.0)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, T) logits."""
        shared = self.shared(inputs.flat())
        related: list[Tensor] = []
        for tower, relate, parents in zip(
            self.specific, self.relations, self._parents, strict=True
        ):
            related.append(relate(torch.cat([tower(shared), *(related[i] for i in parents)], 1)))
        logits: Tensor = self.heads(related)
        return logits
