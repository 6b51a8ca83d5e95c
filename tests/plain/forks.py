"""Processes that start at once, forked from one that has only imported. A test run has one such."""

import multiprocessing

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["pytest", "pandas", "torch._dynamo", "longtail.cli", "longtail.training.api", "onnxscript"]
)
