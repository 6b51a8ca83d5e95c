"""A batch of keys that a device has been sent, and the gradients that come back through it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from longtail import _core
from longtail.device import launch
from longtail.device.link import DeviceLink, StagingArena
from longtail.device.mirror import LOCK, Mirror, Sums, make_ready, mirrors_of
from longtail.device.moves import carry_out, uninterrupted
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
        link, tables = self._link, self._batch.tables
        with LOCK.mutex, link.using():
            mirrors = mirrors_of(self._tables, link)
            if link.has_many_streams:
                make_ready(mirrors, link)
            plan = _core.device.backward(self._batch, [one.core for one in mirrors], trainable)
            sums = Sums(link, plan.floats, tables)
            self._reduce(*self._jobs_of(plan), grads.contiguous(), sums.tensor)
            # While a gradient builds up over several passes, only its flags go ahead.
            sums.start_fetching(tables if plan.words else plan.host_floats)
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

    def _reduce(self, jobs: launch.Jobs, own: Tensor | None, grads: Tensor, sums: Tensor) -> None:
        launch.reduce(jobs, own, self._arena, grads, None, sums)
