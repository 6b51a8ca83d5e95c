"""The gradients that tables gather between steps."""

from collections.abc import Sequence

from longtail import _core
from longtail.table.remote import exchange_of
from longtail.table.table import Table


def discard(tables: Sequence[Table]) -> None:
    """Drops the tables' pending gradients, wherever in this process those are."""
    _core.discard_gradients([table._host for table in tables])
    for table in tables:
        if table._device and table._device.sums:
            table._device.discard()
    if exchange := exchange_of(tables):
        exchange.discarded(tables)
