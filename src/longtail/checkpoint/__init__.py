"""Checkpoints: a directory of numbered, immutable versions. See docs/checkpoint-format.md."""

from longtail.checkpoint.loading import load
from longtail.checkpoint.report import LoadReport
from longtail.checkpoint.saving import save

__all__ = ["LoadReport", "load", "save"]
