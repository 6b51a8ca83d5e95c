"""How a table's rows start."""

from longtail.table.init import Constant, Normal, Uniform

__all__ = ["Constant", "Normal", "Uniform"]
