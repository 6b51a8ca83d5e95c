"""Decides which training steps run through `lt.compile`.

A compiled step rounds differently from an eager one. So that a resumed run repeats the original bit
for bit, the choice depends only on the config, the step's number, the model's state and the batch,
and one graph, whose shapes are settled beforehand, serves every compiled step.
"""

import warnings
from typing import Any

import torch

from longtail.config.run import ResolvedConfig
from longtail.errors import LongtailWarning
from longtail.graph import Compiled
from longtail.models.base import Network
from longtail.models.layers import NORM_MOMENTUM
from longtail.models.schema import Inputs
from longtail.models.zoo import ZOO
from longtail.torch_internals import capture_errors, dynamo
from longtail.training.step.micro_batches import meets_other_rows

_STEPS_TO_REPAY = 3000  # A capture takes about as long as compiling saves in this many steps.


class CompiledNetwork:
    """Runs the dense network for a training step. Only full batches of `rows` are compiled."""

    def __init__(self, net: Network, config: ResolvedConfig, rows: int) -> None:
        self._net, self._train, self._rows = net, config.train, rows
        self._norms = [m for m in net.modules() if isinstance(m, torch.nn.BatchNorm1d)]
        # A user's own network may keep state in Python, which would change what is captured.
        chosen = config.model.name in ZOO if self._train.compile is None else self._train.compile
        replayed = self._train.micro_batches > 1 and any(map(meets_other_rows, net.modules()))
        if replayed and self._train.compile:
            message = "micro-batches cannot be compiled around batch norm or dropout; not compiling"
            warnings.warn(message, LongtailWarning, stacklevel=2)
        wanted = chosen and not replayed
        self._compiled = Compiled(net, True, _whole=True) if wanted else None
        # No run stops before its patience is spent, so some are known to be long from the start.
        certain = (self._train.patience or 0) * (self._train.validate_every or 0)
        self._first = 0 if self._train.compile or certain > _STEPS_TO_REPAY else _STEPS_TO_REPAY

    def __call__(self, inputs: Inputs, step: int) -> Any:
        if self._compiled is None or step <= self._first or not self._suits(inputs):
            return self._net(inputs)
        for sequence in inputs.sequences:
            dynamo().mark_dynamic(sequence, 1)
        try:
            return self._compiled(inputs)
        except capture_errors():
            self._compiled = None  # The capture failed, so nothing has run.
        if self._train.compile:
            message = "the network cannot be captured as one graph, so it trains without compiling"
            warnings.warn(message, LongtailWarning, stacklevel=2)
        return self._net(inputs)

    def _suits(self, inputs: Inputs) -> bool:
        """Whether these inputs can take the compiled step."""
        # A short batch is too rare to capture, and batch norm's momentum falls at first.
        return (
            (inputs.embeddings.is_cpu or bool(self._train.compile))
            and len(inputs.embeddings) == self._rows // self._train.micro_batches
            and all(sequence.shape[1] > 1 for sequence in inputs.sequences)
            and all(norm.training and norm.momentum == NORM_MOMENTUM for norm in self._norms)
        )
