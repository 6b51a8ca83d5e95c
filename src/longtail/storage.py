"""Storage tiers, where a table's rows live. A table takes a list of them, the fastest first."""

from longtail.table.storage import Device, Disk, Mapped, Memory, Redis

__all__ = ["Device", "Disk", "Mapped", "Memory", "Redis"]
