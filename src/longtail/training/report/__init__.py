"""`report.html`: one page about a run, which needs no other file, no script and no network."""

from longtail.training.report.page import render

__all__ = ["render"]
