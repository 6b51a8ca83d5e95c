"""Where a table's rows live: a list of these, from the fastest down."""

from longtail.table.storage import Device, Disk, Mapped, Memory, Redis

__all__ = ["Device", "Disk", "Mapped", "Memory", "Redis"]
