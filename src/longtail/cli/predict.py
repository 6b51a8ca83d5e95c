"""`longtail predict`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longtail.errors import InvalidValueError


def predict(
    run: Annotated[str, Argument(metavar="RUN", help="The folder or URL that `train` made.")],
    data: Annotated[list[Path], Argument(metavar="DATA...", help="Files; labels are not needed.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A .csv, .tsv or .parquet file, not stdout.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="COL", help="Copy this input column. Repeatable.")
    ] = None,
    output: Annotated[
        list[str] | None, Option(metavar="NAME", help="Write only this label. Repeatable.")
    ] = None,
) -> None:
    """Write each row's probabilities as CSV, in input order."""
    if out and out.is_file() and any(path.exists() and out.samefile(path) for path in data):
        raise InvalidValueError(f"{out} is also an input; choose another --out")

    from longtail.data.write import write_file, write_text
    from longtail.training.scoring import TrainedRun

    batches = TrainedRun(run).predict(data, keep=keep or (), outputs=output or ())
    if out:
        write_file(batches, out)
    else:
        write_text(batches, sys.stdout)
