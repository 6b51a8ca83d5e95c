"""Checkpoints: a directory of numbered, immutable versions. docs/format.md has the layout."""

from longtail.checkpoint.loading import load
from longtail.checkpoint.report import LoadReport
from longtail.checkpoint.saving import save

__all__ = ["LoadReport", "load", "save"]
