"""Admission filters, which set how often an id must be seen before it gets a row."""

from longtail.table.admission import Bloom, Counter

__all__ = ["Bloom", "Counter"]
