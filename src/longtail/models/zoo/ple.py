"""Progressive Layered Extraction (Tang et al., 2020): shared experts, and each label's own."""

import functools
from typing import Literal

from torch import Tensor, nn

from longtail.models.base import Count, NetOptions, Network, Share, Widths
from longtail.models.layers import ByName, Size
from longtail.models.schema import Inputs, Names, Schema
from longtail.models.zoo.mmoe import ExpertGate, Experts
from longtail.models.zoo.simple_multitask import TaskTowers


class PLEOptions(NetOptions):
    """PLE's settings: `mmoe`'s, with each label's and the shared experts counted by level."""

    name: Literal["ple"] = "ple"
    levels: Count = 2
    task_experts: Count = 1
    shared_experts: Count = 2
    expert: Widths = (64,)
    tower: Widths = (64,)
    dropout: Share = 0.3

    def build(self, schema: Schema) -> Network:
        return PLE(schema, self)


class Extraction(nn.Module):
    """One level. A label's gate mixes its own and the shared experts; the shared gate mixes all.

    Each gate and expert reads what the level below gave to its label, or to the shared part. The
    top level has no shared gate, since nothing would read it.
    """

    def __init__(self, inputs: Size, labels: Names, options: PLEOptions, *, top: bool) -> None:
        super().__init__()
        experts = functools.partial(Experts, inputs, hidden=options.expert, dropout=options.dropout)
        own, shared = options.task_experts, options.shared_experts
        self.own = ByName((name, experts(own)) for name in labels)
        self.shared = experts(shared)
        self.gates = ByName((name, ExpertGate(inputs, own + shared)) for name in labels)
        everyone = [*((name, i) for name in labels for i in range(own)), *range(shared)]
        self.shared_gate = None if top else ExpertGate(inputs, everyone)

    def forward(self, tasks: list[Tensor], x: Tensor) -> tuple[list[Tensor], Tensor | None]:
        shared = self.shared(x)
        mixed, everyone = [], []
        for experts, gate, task in zip(self.own, self.gates, tasks, strict=True):
            own = experts(task)
            mixed.append(gate(task, own + shared))
            everyone += own
        return mixed, None if self.shared_gate is None else self.shared_gate(x, everyone + shared)


class PLE(Network):
    """logit_k = tower_k(the top level's mix for label k), the paper's equations 2 to 7."""

    def __init__(self, schema: Schema, options: PLEOptions) -> None:
        super().__init__(schema)
        width, top = options.expert[-1], options.levels - 1
        self.levels = nn.ModuleList(
            Extraction(width if level else schema.flat, schema.labels, options, top=level == top)
            for level in range(options.levels)
        )
        self.heads = TaskTowers(schema, width, options.tower, options.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, T) logits."""
        shared = inputs.flat()
        tasks = [shared] * len(self.schema.tasks)
        for level in self.levels:
            tasks, shared = level(tasks, shared)
        logits: Tensor = self.heads(tasks)
        return logits
