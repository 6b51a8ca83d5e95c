"""What a step does to the tables of this process, once their gradients are here."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from longtail import _core
from longtail.table.runtime import explaining
from longtail.table.state import TableState, write_locked


def apply(groups: Sequence[tuple[Any, ...]], device_tiers: bool) -> None:
    """Takes the step. Each group is its tables' states, then the rest of one of `_core.step`."""
    tables: list[TableState] = [table for group in groups for table in group[0]]
    cores: Any = [([table.host for table in group[0]], *group[1:]) for group in groups]
    with write_locked(tables):
        on_devices = device_tiers or any(table.device for table in tables)
        with explaining(tables), _device_part(groups, on_devices):
            _core.step(cores, torch.get_num_threads())
        for table in tables:
            if table.strings:
                table.strings.sweep(table.host)


def _device_part(groups: Sequence[Any], needed: bool) -> AbstractContextManager[None]:
    if not needed:
        return nullcontext()
    from longtail.device.step import updating

    return updating([group[:3] for group in groups])
