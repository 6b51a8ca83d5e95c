"""Initializers, which give a table's new rows their first values."""

from longtail.table.init import Constant, Normal, Uniform

__all__ = ["Constant", "Normal", "Uniform"]
