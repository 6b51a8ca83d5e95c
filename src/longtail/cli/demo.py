"""`longtail demo`."""

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option


def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the log, run and bundle in this new folder.")
    ] = None,
) -> None:
    """Train, test and serve a model on a simulated click log."""
    from longtail.training.demo import run_demo

    with tempfile.TemporaryDirectory(prefix="longtail-demo-") as scratch:
        result = run_demo(out or Path(scratch))
    print(f"DeepFM on a simulated click log, tested on {result.test_rows:,} new rows")
    print(f"  AUC            {result.auc:.4f}")
    print(f"  best possible  {result.best_auc:.4f}  (from the simulator's true probabilities)")
    print(f"  samples/s      {result.samples_per_second:,.0f}")
    print("Rows per table, with no vocabulary or size given")
    for name, rows in result.table_rows.items():
        print(f"  {name:<15}{rows:,}")
    headings = "Exported, and served on loopback", "And a next-item model's recommendation"
    for heading, (url, request, answer) in zip(headings, result.exchanges, strict=True):
        print(f"{heading}\n  POST {url}\n  {request}\n  {answer}")
    if out:
        print(f"Next: longtail serve {shlex.quote(str(out / 'bundle'))}")
