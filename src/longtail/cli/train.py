"""`longtail train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def train(
    out: Annotated[Path, Option(metavar="RUN", help="The folder to create for this run.")],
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
        Path | None, Option(metavar="FILE", help="Settings in TOML, such as a run's config.toml.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting, such as tables.dim=32. Repeatable."),
    ] = None,
) -> None:
    """Train a model on a click log, and keep the best one in RUN."""
    from longtail.training import trainer
    from longtail.training.overrides import build_config, parse_assignment, read_layer
    from longtail.training.progress import describe

    columns = {"labels": label or None, "ignore": ignore or None}
    flags = {
        "seed": seed,
        "data": {"train": data or None, "valid": valid or None, "format": format, **columns},
        "model": {"name": model},
        "train": {"epochs": epochs, "batch_size": batch_size},
    }
    file = read_layer(config) if config else {}
    result = trainer.train(
        build_config(file, flags, *map(parse_assignment, assignments or ())), out
    )
    print(f"Saved the best model (step {result.step:,}) in {out}")
    print(f"On {result.valid.rows:,} validation rows:", *describe(result.valid), sep="\n  ")
