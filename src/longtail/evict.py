"""Policies that remove rows, inside `step()`."""

from longtail.table.eviction import Capacity, Idle, SmallNorm

__all__ = ["Capacity", "Idle", "SmallNorm"]
