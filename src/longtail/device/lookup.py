"""A pooled lookup on a device, and its backward pass."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longtail import _core
from longtail._core.lookup import Mode
from longtail.device import launch
from longtail.device.link import link_to
from longtail.device.mirror import LOCK
from longtail.device.staged import StagedBatch
from longtail.table.keys import KeyArray
from longtail.table.state import TableState


class DeviceLookup(StagedBatch):
    """The twin of the core's `lookup.Pooling`, with the same arguments. Making it fills `out`.

    It keeps what backward needs, so the tables may change in between.
    """

    def __init__(
        self,
        tables: Sequence[TableState],
        features: Sequence[int],
        keys: KeyArray,
        offsets: NDArray[np.int64] | None,
        weights: NDArray[np.float32] | None,
        out: Tensor,
        modes: Sequence[Mode],
        max_norm: float | None,
        padding: int | None,
        training: bool,
        weight_grads: bool,
        threads: int,
        distinct: _core.lookup.DistinctKeys | None,
    ) -> None:
        self._max_norm, link = max_norm, link_to(out.device)
        bags = (features, keys, offsets, weights, len(out), modes)
        options = (padding, training, torch.is_grad_enabled(), threads, distinct)
        with LOCK.mutex, link.using():
            super().__init__(tables, link, lambda cores: _core.device.batch(cores, *bags, *options))
            self._pool(out, Mode.max in modes, max_norm is not None or weight_grads)

    def _pool(self, out: Tensor, has_max: bool, keeps_copies: bool) -> None:
        self._winners = torch.full_like(out, -1, dtype=torch.int32) if has_max else None
        if keeps_copies:
            self._copies = self._link.empty(self._batch.floats)
            launch.gather(self._table_jobs, self._arena, self._copies)
        if self._max_norm is not None:
            self._shrinks = [_clip(rows, self._max_norm) for rows in self._by_table(self._copies)]
        source = None if self._max_norm is None else self._copies
        launch.pool(self._jobs, self._batch.tables, self._arena, source, out, self._winners)

    def _reduce(self, jobs: launch.Jobs, own: Tensor | None, grads: Tensor, sums: Tensor) -> None:
        if self._max_norm is None:
            launch.reduce(jobs, own, self._arena, grads, self._winners, sums)
            return
        through = self._link.empty(self._batch.floats)
        launch.reduce(self._table_jobs, None, self._arena, grads, self._winners, through)
        parts = self._by_table(through), self._by_table(self._copies), self._shrinks
        for grad, clipped, shrinks in zip(*parts, strict=True):
            _unclip(grad, clipped, shrinks, self._max_norm)
        launch.reduce(jobs, own, self._arena, through, None, sums, summed=True)

    def weight_backward(self, grads: Tensor, out: NDArray[np.float32], threads: int) -> None:
        """Writes each input weight's gradient to `out`."""
        with LOCK.mutex, self._link.using():
            dots, skip = self._link.empty(self._batch.terms), self._batch.tables
            launch.dots(self._jobs, skip, self._arena, self._copies, grads.contiguous(), dots)
        self._batch.weight_backward(dots.numpy(force=True), out)

    def _by_table(self, buffer: Tensor) -> Iterator[Tensor]:
        """Each table's (keys, dim) part of a buffer."""
        fields = (launch.column(self._table_jobs, name) for name in ("first", "groups", "dim"))
        for first, keys, dim in zip(*(field.tolist() for field in fields), strict=True):
            yield buffer[first : first + keys * dim].view(keys, dim)


def _clip(rows: Tensor, limit: float) -> Tensor:
    """Scales the rows that are longer than `limit` down to it, and returns the factors."""
    norms = rows.square().sum(1, keepdim=True).sqrt()
    shrinks = torch.where(norms > limit, limit / norms, 1)
    rows.mul_(shrinks)
    return shrinks


def _unclip(grad: Tensor, clipped: Tensor, shrinks: Tensor, limit: float) -> None:
    """A clipped vector keeps its length, so only the gradient across it reaches the row."""
    along = (clipped * grad).sum(1, keepdim=True) / limit / limit
    grad.copy_(torch.where(shrinks == 1, grad, shrinks * (grad - along * clipped)))
