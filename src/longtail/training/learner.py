"""A model with its optimizers: the state that a step changes and a checkpoint holds."""

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import longtail as lt
from longtail.data.batch import Batch
from longtail.errors import InvalidValueError
from longtail.training.config import RunConfig


class Learner:
    """Trains on batches. The last of its `optimizers` is the dense network's."""

    def __init__(self, config: RunConfig) -> None:
        self.model = config.build_model()
        self._norms = [m for m in self.model.modules() if isinstance(m, torch.nn.BatchNorm1d)]
        self._options = config.optimizer
        self.optimizers = config.optimizer.build(self.model)
        self._rates = [[group["lr"] for group in one.param_groups] for one in self.optimizers]

    def step(self, batch: Batch) -> float:
        """Take one step, and return the mean loss before it."""
        if len(batch) < 2:
            raise InvalidValueError("there is only one row to train on; a model needs more data")
        self._prepare()
        loss = binary_cross_entropy_with_logits(self.model(batch), torch.from_numpy(batch.labels))
        if not loss.isfinite():
            raise InvalidValueError(
                f"training diverged (the loss is {loss.item()}); "
                "lower optimizer.dense.lr or optimizer.tables.lr"
            )
        torch.autograd.backward(loss)
        self._options.clip(self.model)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    def scale_rates(self, scale: float) -> None:
        """Set the learning rates to the configured ones times `scale`."""
        for optimizer, rates in zip(self.optimizers, self._rates, strict=True):
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * scale

    def table_rows(self) -> dict[str, int]:
        """How many rows each table holds."""
        return {name: len(table) for name, table in lt.tables(self.model).items()}

    def _prepare(self) -> None:
        if not self.model.training:
            self.model.train()
        # Batch norm's running variance starts at 1, thousands of times that of fresh embeddings,
        # and would spoil the first 100 steps' validations. Start it as a plain average instead.
        for norm in self._norms:
            assert norm.num_batches_tracked is not None
            norm.momentum = max(0.1, 1 / (int(norm.num_batches_tracked) + 1))
