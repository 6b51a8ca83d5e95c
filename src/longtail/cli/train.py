"""`longtail train`."""

import shlex
import sys
from typing import Annotated

from typer import Argument, Exit, Option


def train(
    out: Annotated[str, Option(metavar="RUN", help="A folder or URL for this run.")],
    data: Annotated[
        list[str] | None, Argument(metavar="DATA...", help="CSV, TSV (gzipped too) or Parquet.")
    ] = None,
    label: Annotated[
        list[str] | None, Option(metavar="COL", help="A column to predict. Repeatable.")
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="deepfm (default) or dlrm.")] = None,
    valid: Annotated[
        list[str] | None,
        Option(metavar="DATA", help="Validate on this file, not on held-out rows. Repeatable."),
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="COL", help="A column to leave out. Repeatable.")
    ] = None,
    format: Annotated[
        str | None,
        Option(metavar="NAME", help="auto (default), or criteo: label, I1-I13, C1-C26, no header."),
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="At most N passes (20).")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Rows a step (1024).")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Seeds all randomness (0).")] = None,
    config: Annotated[
        str | None, Option(metavar="FILE", help="Settings in TOML, such as a run's config.toml.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting, such as tables.dim=32. Repeatable."),
    ] = None,
    checkpoint_every: Annotated[
        str | None, Option(metavar="STEPS|30s", help="Save this often, in steps or time (60s).")
    ] = None,
    warm_start: Annotated[
        str | None, Option(metavar="RUN", help="Begin from this run's best model and features.")
    ] = None,
) -> None:
    """Train a model on a click log, and keep the best one in RUN. Run it again to resume."""
    from longtail.training import trainer, warm
    from longtail.training.folder import RunFolder
    from longtail.training.overrides import parse_assignment, read_layer
    from longtail.training.progress import describe
    from longtail.training.signals import Interrupted

    columns = {"labels": label or None, "ignore": ignore or None}
    flags = {
        "seed": seed,
        "warm_start": warm_start,
        "data": {"train": data or None, "valid": valid or None, "format": format, **columns},
        "model": {"name": model},
        "train": {"epochs": epochs, "batch_size": batch_size, "checkpoint_every": checkpoint_every},
    }
    file = read_layer(config) if config else {}
    settings = warm.configure(out, file, flags, *map(parse_assignment, assignments or ()))
    try:
        result = trainer.train(settings, out)
    except Interrupted as stop:
        again = shlex.join(
            ["longtail", "train", "--config", RunFolder(out).config_file, "--out", out]
        )
        print(f"{stop}. To resume, run the same command, or:\n  {again}", file=sys.stderr)
        raise Exit(stop.status) from None
    print(f"The best model (step {result.step:,}) is in {out}")
    print(f"On {result.valid.rows:,} validation rows:", *describe(result.valid), sep="\n  ")
