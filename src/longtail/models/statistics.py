"""Each id's own statistics as inputs: how often it was seen, and with what labels.

A step reads them before it adds its own rows, so a row never sees its own label. The rows are added
as a gradient, which is how they reach shards, parameter servers and devices.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import longtail as lt
from longtail.data.batch import Batch
from longtail.data.features import FeatureSpec
from longtail.models.lookups import Lookups, TableMaker
from longtail.models.schema import Task
from longtail.optim.optimizer import Group, Rule
from longtail.table import columns
from longtail.table.state import state_of
from longtail.torch_internals import backward

_PRIOR_ROWS = 4
# Fresh vectors are near 0. Beside inputs of size 1, they took several more epochs to be heard.
_SCALE = 0.25
# At each step that has the id. It follows drift, and keeps the sums where float32 can add to them.
_DECAY = 1e-4


class Tally(lt.optim.SGD):
    """Adds each step's rows to the statistics, whatever a schedule does to learning rates."""

    def __init__(self, tables: Sequence[lt.Table]) -> None:
        super().__init__(tables, weight_decay=_DECAY, maximize=True)

    def _rule(self, group: Group) -> Rule:
        return "sgd", [1.0]


class Statistics(Lookups):
    """The lookups of some features' statistics.

    A row has two halves: what earlier runs counted, and what this one has. Each is the id's rows,
    and then the sum of each label over them.

    Attributes:
        cells: the names of the numbers that the network gets.
    """

    def __init__(self, spec: FeatureSpec, tables: TableMaker, tasks: Sequence[Task]) -> None:
        half, features = 1 + len(tasks), tables.counted
        super().__init__(
            spec, lambda n: tables.weights(n, "statistics", 2 * half), 2 * half, features
        )
        parts = ["count", *(f"rate of {task.name}" for task in tasks)]
        self.cells = [f"{name}: {part}" for name in features for part in parts]
        self.own, self._half = [self.tables[name][0] for name in features], half
        self._regression = np.array([task.regression for task in tasks])
        self._rate = np.array([task.rate or 0.5 for task in tasks], np.float32)
        self._mean, self._std = np.array([[t.mean, t.std] for t in tasks], np.float32).T

    def numbers(self, batch: Batch, count: float) -> Tensor:
        """Returns the (B, cells) inputs. The next step adds the rows `count` times."""
        with torch.set_grad_enabled(bool(count)):
            rows = self(batch)
        if count:
            backward(rows, self._amounts(batch, count).to(rows.device)[:, None].expand(rows.shape))
        inputs = self.inputs_of(rows.numpy(force=True).reshape(-1, self._dim))
        return torch.from_numpy(inputs.reshape(len(batch), len(self.cells)))

    def inputs_of(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """Turns rows into how sure they are, and how far each label's rate is from the usual one.

        An id with no rows gives zeros.
        """
        halves = np.ascontiguousarray(rows.T)  # NumPy is slow along a short axis.
        totals, rate = halves[: self._half] + halves[self._half :], self._rate[:, None]
        seen, sums = totals[:1], totals[1:]
        ones, zeros = sums.clip(min=0) / rate, (seen - sums).clip(min=0) / (1 - rate)
        apart = np.log((ones + _PRIOR_ROWS) / (zeros + _PRIOR_ROWS))
        if self._regression.any():
            apart = np.where(self._regression[:, None], 2 * sums / (seen + _PRIOR_ROWS), apart)
        inputs = np.concatenate([seen / (seen + _PRIOR_ROWS), apart]) * np.float32(_SCALE)
        return np.ascontiguousarray(inputs.T)

    def count_anew(self, *, keep: bool = False) -> None:
        """Clears what this run has counted, or with `keep`, files it under earlier runs."""
        half = self._half

        def change(rows: columns.Columns) -> None:
            rows["vector"][:, :half] += rows["vector"][:, half:] * keep
            rows["vector"][:, half:] = 0

        for table in self.own:
            columns.rewrite(state_of(table), lambda rows: rows["vector"][:, half] != 0, change)

    def forget(self, batches: Iterable[Batch] | None) -> None:
        """Drops all that is known of these rows' ids, or of every id, since it has their labels."""
        for table in self.own if batches is None else ():
            table.clear()
        for batch in batches or ():
            for table, keys in self.wanted(batch):
                table.remove(keys)

    def _amounts(self, batch: Batch, count: float) -> Tensor:
        amounts = np.zeros((len(batch), self._dim), np.float32)
        weights = count if batch.sample_weights is None else count * batch.sample_weights[:, None]
        amounts[:, self._half] = 1
        amounts[:, self._half + 1 :] = (batch.labels - self._mean) / self._std
        return torch.from_numpy(amounts * weights)
