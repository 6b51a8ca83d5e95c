"""A frozen net from one number to a vector, as a table of fifth-order polynomials."""

from longtail.nn.tabulated.module import Tabulated, tabulate

__all__ = ["Tabulated", "tabulate"]
