"""From a torch model to a bundle: cut it at its lookups, trace what is left, check, and write."""

from longtail.exporting.own import export

__all__ = ["export"]
