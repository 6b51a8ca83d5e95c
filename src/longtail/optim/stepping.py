"""What a step does to the tables of this process, once their gradients are here."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from longtail import _core
from longtail.table.faults import explain
from longtail.table.locks import holding


def apply(groups: Sequence[tuple[Any, ...]], device_tiers: bool) -> None:
    """Each group is its tables, then the rest of a group of `_core.step`."""
    tables = [table for group in groups for table in group[0]]
    cores: Any = [([table._host for table in group[0]], *group[1:]) for group in groups]
    with holding([table._write_lock for table in tables]):
        try:
            with _device_part(groups, device_tiers or any(table._device for table in tables)):
                _core.step(cores, torch.get_num_threads())
        except _core.Fault as fault:
            raise explain(fault, tables) from None
        for table in tables:
            if table._strings:
                table._strings.sweep(table._host)


def _device_part(groups: Sequence[Any], needed: bool) -> AbstractContextManager[None]:
    if not needed:
        return nullcontext()
    from longtail.device.step import updating

    return updating([group[:3] for group in groups])
