"""Moves rows and sums between tables and a payload: one flat buffer that goes to other devices.

csrc/device/payload.h has its layout. Each function takes all the tables, in the messages' order.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from longtail import _core
from longtail._core.device import Payload
from longtail.device import launch, mirrors_in
from longtail.device.link import DeviceLink, StagingArena
from longtail.device.lookup import StagedBatch
from longtail.device.mirror import (
    LOCK,
    Mirror,
    has_host_gradient,
    make_ready,
    mirrors_of,
)
from longtail.table.runtime import explaining
from longtail.table.state import TableState


def rows_of(shards: Sequence[TableState], payload: Payload, link: DeviceLink) -> Tensor:
    """The rows that were asked for. Those that the device lacks move into their tiers."""
    with _using(shards, payload, link) as mirrors:
        floats = link.empty(sum(payload.sizes))
        if mirrors:
            _staged(shards, payload, link, is_gradient=False).deal(floats)
    return floats


def lend(copies: Sequence[TableState], payload: Payload, link: DeviceLink, floats: Tensor) -> None:
    """Has lookups read the rows where they arrived. The copies must have their keys already."""
    with _using(copies, payload, link) as mirrors:
        if mirrors:
            cores = [mirror.core for mirror in mirrors]
            _core.device.lend(cores, payload, floats.data_ptr(), torch.get_num_threads())
        for mirror in mirrors:
            mirror.borrowed = floats


def can_take_sums(copies: Sequence[TableState], link: DeviceLink) -> bool:
    """Whether all their gradients are on this device, and numbers that any rule can take."""
    with LOCK.mutex:
        return not any(map(has_host_gradient, copies)) and all(
            mirror.sums is None or (mirror.link is link and mirror.sums.is_safe())
            for mirror in mirrors_in(copies)
        )


def take_sums(copies: Sequence[TableState], payload: Payload, link: DeviceLink) -> Tensor:
    """Consumes the copies' pending gradients."""
    with _using(copies, payload, link) as mirrors:
        floats = link.empty(sum(payload.sizes))
        if not mirrors:
            return floats
        make_ready(mirrors, link)
        arena = StagingArena(link, payload.words_for_sums, len(mirrors))
        cores = [mirror.core for mirror in mirrors]
        _core.device.stage_sums(cores, payload, arena.array, torch.get_num_threads())
        arena.send()
        launch.deal(arena.jobs, 0, arena.device, floats)
        for mirror in mirrors:
            mirror.discard()
    return floats


def give_sums(
    shards: Sequence[TableState], payload: Payload, link: DeviceLink, floats: Tensor, scale: float
) -> None:
    """Adds the sums, each times `scale` and in their order, to the shards' pending gradients."""
    with _using(shards, payload, link) as mirrors:
        if mirrors:
            staged = _staged(shards, payload, link, is_gradient=True)
            staged.backward(floats.mul_(scale), [True] * len(mirrors), torch.get_num_threads())


@contextmanager
def _using(
    tables: Sequence[TableState], payload: Payload, link: DeviceLink
) -> Iterator[list[Mirror]]:
    with LOCK.mutex, link.using():
        mirrors = mirrors_of([tables[number] for number in payload.tables], link)
        with explaining(mirrors):
            yield mirrors


def _staged(
    shards: Sequence[TableState], payload: Payload, link: DeviceLink, is_gradient: bool
) -> StagedBatch:
    tables, threads = [shards[number] for number in payload.tables], torch.get_num_threads()
    return StagedBatch(
        tables, link, lambda cores: _core.device.payload_batch(cores, payload, is_gradient, threads)
    )
