"""What an optimizer's step and gradient clipping must do for tables that a device has a part of."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

import torch
from torch import Tensor

from longtail import _core
from longtail.device import launch, limit_of, mirrors_in
from longtail.device.link import DeviceLink, StagingArena
from longtail.device.mirror import (
    LOCK,
    Mirror,
    grouped,
    hand_down,
    has_host_gradient,
    make_ready,
)
from longtail.device.moves import carry_out, uninterrupted
from longtail.errors import LongtailWarning
from longtail.table.runtime import explaining
from longtail.table.state import TableState

Group: TypeAlias = tuple[Sequence[TableState], str, Sequence[float]]
"""Tables, and their rule's name and settings."""


@contextmanager
def updating(groups: Sequence[Group]) -> Iterator[None]:
    """Goes around the core's step, with the tables' write locks held.

    A table with a tier has its rows updated on the device. Any other gives its sums to the host. So
    does one whose state is about to change shape, or whose gradient the host may have to refuse.
    """
    with LOCK.mutex:
        able, on_host = _divide(groups)
        updates = _plan(able)  # While the GPU may still be busy with the backward pass.
        if unsafe := _unsafe(able):
            on_host += unsafe
            updates = _plan([mirror for mirror in able if mirror not in unsafe])
        for mirror in on_host:
            if mirror.limit:
                mirror.drain()
        hand_down(on_host)
        with ExitStack() as stack:
            if updates:
                stack.enter_context(uninterrupted())
            for update in updates:
                stack.callback(update.finish)
                update.hand_over()
            yield


def _divide(groups: Sequence[Group]) -> tuple[list[Mirror], list[Mirror]]:
    """The mirrors of the tables that have a gradient, by where their rows can be updated."""
    able: list[Mirror] = []
    on_host: list[Mirror] = []
    for tables, rule, settings in groups:
        mirrors = mirrors_in(tables)
        with explaining(mirrors):
            verdicts = _core.device.can_update([one.core for one in mirrors], rule, settings)
        for mirror, can in zip(mirrors, verdicts, strict=True):
            if can:
                able.append(mirror)
            elif mirror.sums or mirror.core.has_host_gradient():
                on_host.append(mirror)
        if len(mirrors) < len(tables):
            warn_of_unused_tiers(tables)
    return able, on_host


def _plan(mirrors: list[Mirror]) -> list["_Update"]:
    return [_Update(*one) for one in grouped(mirrors, "link").items()]


def _unsafe(mirrors: list[Mirror]) -> list[Mirror]:
    """Those whose gradient the host must judge. It waits for the backward pass."""
    by_sums = grouped(mirrors, "sums").items()
    return [one for sums, members in by_sums if not (sums and sums.is_safe()) for one in members]


def warn_of_unused_tiers(tables: Sequence[TableState]) -> None:
    for table in tables:
        if limit_of(table) and not (read := table.readable).device and has_host_gradient(read):
            warnings.warn(
                f"{table} has a Device tier, but is training on the host since its module is on "
                'the CPU; call model.to("cuda")',
                LongtailWarning,
                stacklevel=2,
            )


class _Update:
    """One device's share of a step. Making it does all that can fail before a table changes."""

    def __init__(self, link: DeviceLink, mirrors: list[Mirror]) -> None:
        self._link, self._mirrors = link, mirrors
        with link.using(), explaining(mirrors):
            make_ready(mirrors, link)
            self._plan = self._survey()
            while wanted := self._plan.wanted():
                for position, words in wanted:
                    mirrors[position].grow(words)
                self._plan = self._survey()
            self._arena = StagingArena(link, self._plan.words, len(mirrors))

    def _survey(self) -> _core.device.Step:
        return _core.device.step([one.core for one in self._mirrors], torch.get_num_threads())

    def hand_over(self) -> None:
        with explaining(self._mirrors):
            self._plan.hand_over(self._arena.array)

    def finish(self) -> None:
        mirrors, arena, evicting = self._mirrors, self._arena, self._plan.finish()
        for mirror in mirrors:
            mirror.is_dirty = True
        with self._link.using():
            carry_out(arena, arena.jobs, self._plan.first_row_word, mirrors, launch.update)
        for mirror in mirrors:
            mirror.sums = None
        for mirror in (mirrors[position] for position in evicting):
            mirror.write_back()
            with explaining([mirror]):
                mirror.core.evict(torch.get_num_threads())


def pending_sums(tables: Sequence[TableState]) -> list[tuple[Tensor, float]]:
    """The gradients that are on a device, each with the factor that it is still to be scaled by."""
    with LOCK.mutex:
        mirrors = [mirror for mirror in mirrors_in(tables) if mirror.sums]
        with explaining(mirrors):  # A key with a gradient on both sides must count once.
            hand_down([mirror for mirror in mirrors if mirror.core.has_host_gradient()])
        for link, members in grouped(mirrors, "link").items():
            with link.using():
                make_ready(members, link)
        spans = [(one.sums.tensor, *one.core.pending()) for one in mirrors if one.sums]
        return [(sums[first : first + size], scale) for sums, first, size, scale in spans if size]
