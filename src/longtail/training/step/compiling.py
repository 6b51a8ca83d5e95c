"""Decides which training steps run through `lt.compile`, if the config asks for it.

A compiled step rounds differently from an eager one. So that a resumed run repeats the original bit
for bit, the choice depends only on the config, the model's state and the batch,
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
from longtail.torch_internals import capture_errors, dynamo
from longtail.training.step.stand_ins import meets_other_rows


class CompiledNetwork:
    """Runs the dense network for a training step. Only full batches of `rows` are compiled."""

    def __init__(self, net: Network, config: ResolvedConfig, rows: int) -> None:
        self._net, self._train, self._rows = net, config.train, rows
        self._norms = [m for m in net.modules() if isinstance(m, torch.nn.BatchNorm1d)]
        wanted, in_parts = bool(self._train.compile), self._train.micro_batches > 1
        if wanted and in_parts and any(map(meets_other_rows, net.modules())):
            message = "micro-batches cannot be compiled around batch norm or dropout; not compiling"
            warnings.warn(message, LongtailWarning, stacklevel=2)
            wanted = False
        self._compiled = Compiled(net, True, _whole=True) if wanted else None

    def __call__(self, inputs: Inputs) -> Any:
        if self._compiled is None or not self._suits(inputs):
            return self._net(inputs)
        for sequence in inputs.sequences:
            dynamo().mark_dynamic(sequence, 1)
        try:
            return self._compiled(inputs)
        except capture_errors():
            self._compiled = None  # The capture failed, so nothing has run.
        message = "the network cannot be captured as one graph, so it trains without compiling"
        warnings.warn(message, LongtailWarning, stacklevel=2)
        return self._net(inputs)

    def _suits(self, inputs: Inputs) -> bool:
        """Whether these inputs can take the compiled step."""
        # A short batch is too rare to capture, and batch norm's momentum falls at first.
        return (
            len(inputs.embeddings) == self._rows // self._train.micro_batches
            and all(sequence.shape[1] > 1 for sequence in inputs.sequences)
            and all(norm.training and norm.momentum == NORM_MOMENTUM for norm in self._norms)
        )
