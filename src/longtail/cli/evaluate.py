"""`longtail evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def evaluate(
    run: Annotated[str, Argument(metavar="RUN", help="The folder or URL that `train` made.")],
    data: Annotated[list[Path], Argument(metavar="DATA...", help="Files with labels.")],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure a trained model's AUC and log loss."""
    import json

    from longtail.training.progress import describe
    from longtail.training.scoring import TrainedRun

    result = TrainedRun(run).evaluate(data)
    if as_json:
        print(json.dumps(result.model_dump()))
    else:
        print(f"On {result.rows:,} rows:", *describe(result), sep="\n  ")
