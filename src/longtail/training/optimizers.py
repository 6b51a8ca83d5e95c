"""The `[optimizer]` section of a run config."""

import torch
from pydantic import PositiveFloat

import longtail as lt
from longtail.data.settings import Settings
from longtail.models.recommender import Recommender

_FIRST_SUM = 1e-10  # From 0, Adagrad moves a new row by a full `lr`, however faint its gradient.


class DenseOptimizerOptions(Settings):
    """Adam, for the dense network."""

    lr: PositiveFloat = 0.001


class TableOptimizerOptions(Settings):
    """Adagrad, for the tables."""

    lr: PositiveFloat = 0.02


class OptimizerOptions(Settings):
    """One optimizer for each part of the model."""

    dense: DenseOptimizerOptions = DenseOptimizerOptions()
    tables: TableOptimizerOptions = TableOptimizerOptions()

    def build(self, model: Recommender) -> list[torch.optim.Optimizer]:
        """The tables' optimizers, then the dense one."""
        return [
            lt.optim.Adagrad(
                lt.tables(model), lr=self.tables.lr, initial_accumulator_value=_FIRST_SUM
            ),
            torch.optim.Adam(model.parameters(), lr=self.dense.lr, fused=True),
        ]

    def clip(self, model: Recommender) -> None:
        """Called between backward and the optimizers' steps."""
