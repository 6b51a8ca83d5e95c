"""A pooled lookup on a device: the keys that it is sent, its forward pass and its backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longtail import _core
from longtail._core.lookup import Mode
from longtail.device import launch
from longtail.device.link import DeviceLink, StagingArena, link_to
from longtail.device.mirror import LOCK, Mirror, Sums, make_ready, mirrors_of
from longtail.device.moves import carry_out, uninterrupted
from longtail.table.keys import KeyArray
from longtail.table.state import TableState


class StagedBatch:
    """Make it with the lock held and the link in use. The tables may change afterwards."""

    def __init__(
        self,
        tables: Sequence[TableState],
        link: DeviceLink,
        batch_of: Callable[[list[_core.device.Mirror]], _core.device.Batch],
    ) -> None:
        self._tables, self._link = tables, link
        mirrors = mirrors_of(tables, link)
        make_ready(mirrors, link)
        self._batch = batch_of([mirror.core for mirror in mirrors])
        self._stage(mirrors)

    def _stage(self, mirrors: list[Mirror]) -> None:
        """Puts every row on the device. It takes a second try if a tier has had to start anew."""
        batch, staged = self._batch, False
        tiered = [mirror for mirror in mirrors if mirror.limit]
        for position, words in batch.wanted() if tiered else ():
            mirrors[position].grow(words)
        while not staged:
            arena = StagingArena(self._link, batch.words, batch.tables + len(mirrors))
            with uninterrupted() if tiered else nullcontext():
                try:
                    staged = batch.stage(arena.array, torch.get_num_threads())
                finally:
                    carry_out(arena, arena.jobs[: batch.tables], batch.first_row_word, tiered)
        self._arena, self._jobs = arena.device, arena.jobs.copy()  # The pinned half can go.
        self._table_jobs = self._jobs[: batch.tables]

    def deal(self, out: Tensor) -> None:
        """Copies each key's row to its position in a payload."""
        launch.deal(self._jobs, self._batch.tables, self._arena, out)

    def backward(self, grads: Tensor, trainable: Sequence[bool], threads: int) -> None:
        """Adds to the tables' pending gradients, and may be repeated."""
        link = self._link
        with LOCK.mutex, link.using():
            mirrors = mirrors_of(self._tables, link)
            if link.has_many_streams:
                make_ready(mirrors, link)
            plan = _core.device.backward(self._batch, [one.core for one in mirrors], trainable)
            sums = Sums(link, plan.floats)
            self._reduce(*self._jobs_of(plan), grads.contiguous(), sums)
            # While a gradient builds up over several passes, none of it goes ahead.
            sums.start_fetching(0 if plan.words else plan.host_floats)
            plan.commit(sums.tensor.data_ptr())
            for mirror, takes in zip(mirrors, trainable, strict=True):
                if takes:
                    mirror.sums = sums

    def _jobs_of(self, plan: _core.device.Backward) -> tuple[launch.Jobs, Tensor | None]:
        """A pass that adds to a pending gradient has jobs of its own, in an arena of its own."""
        if not plan.words:
            return self._table_jobs, None
        merged = StagingArena(self._link, plan.words, len(self._table_jobs))
        plan.stage(merged.array)
        merged.send()
        return merged.jobs, merged.device

    def _reduce(self, jobs: launch.Jobs, own: Tensor | None, grads: Tensor, sums: Sums) -> None:
        launch.reduce(jobs, own, self._arena, grads, None, sums)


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

    def _reduce(self, jobs: launch.Jobs, own: Tensor | None, grads: Tensor, sums: Sums) -> None:
        if self._max_norm is None:
            launch.reduce(jobs, own, self._arena, grads, self._winners, sums)
            return
        through = Sums(self._link, self._batch.floats)
        launch.reduce(self._table_jobs, None, self._arena, grads, self._winners, through)
        parts = self._by_table(through.tensor), self._by_table(self._copies), self._shrinks
        for grad, clipped, shrinks in zip(*parts, strict=True):
            _unclip(grad, clipped, shrinks, self._max_norm)
        launch.reduce(jobs, own, self._arena, through.tensor, None, sums, summed=True)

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
