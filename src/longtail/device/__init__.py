"""Lookups and updates on a GPU. The modules behind this one load Triton, so are imported late.

The host does all the work on keys, and the device all the work on floats. docs/gpu.md has the plan.
"""

import functools
from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

import torch

from longtail.errors import StateError
from longtail.table.state import TableState
from longtail.table.storage import Device
from longtail.table.table import Table

if TYPE_CHECKING:
    from longtail.device.mirror import Mirror


def require(what: str, gpu: int | None = None) -> None:
    """Raises unless this machine has what `what` takes: Triton, and this CUDA GPU or any."""
    if not torch.cuda.is_available() and (gpu is not None or not _is_interpreted()):
        reason = "torch finds none" if torch.version.cuda else "this torch is built for CPUs only"
        raise StateError(
            f"{what} needs a CUDA GPU, but {reason}; leave it out to run on the CPU, or use a "
            "machine with a GPU, its driver and a CUDA build of torch"
        )
    if not _has_triton():
        raise StateError(f"{what} needs Triton: pip install triton")
    if gpu and gpu >= (count := torch.cuda.device_count()):
        raise StateError(f"{what} names no GPU; torch finds {count}, numbered from 0")


def limit_of(table: Table | TableState) -> int:
    """Returns the bytes of a table's device tier, or 0 if it has none."""
    top = table.storage[0]
    return int(top.limit) if isinstance(top, Device) else 0


def mirrors_in(tables: Iterable[TableState]) -> list["Mirror"]:
    """Lists what devices hold of these tables, passing over those that are on none."""
    return cast("list[Mirror]", [table.device for table in tables if table.device])


def fetch_gradients(tables: Iterable[TableState]) -> None:
    """Brings to the host whatever part of their pending gradients is on a device."""
    if mirrors := mirrors_in(tables):
        from longtail.device.mirror import LOCK, hand_down

        with LOCK.mutex:
            hand_down(mirrors)


def pool(*arguments: Any) -> Any:
    """Does what the core's `lookup.pool` does, for an output on a device."""
    return _lookup()(*arguments)


@functools.cache
def _lookup() -> Any:
    from longtail.device.lookup import DeviceLookup

    return DeviceLookup


def _has_triton() -> bool:
    return find_spec("triton") is not None


def _is_interpreted() -> bool:
    """Whether Triton runs its kernels on the CPU, as it does for the tests."""
    if not _has_triton():
        return False
    import triton

    return bool(triton.knobs.runtime.interpret)
