"""`longtail evaluate`."""

import warnings
from typing import Annotated

from typer import Argument, Option

from longtail.cli.flags import MemorySize, SpillFolder, open_scorer
from longtail.errors import LongtailWarning


def evaluate(
    run: Annotated[str, Argument(metavar="RUN|BUNDLE", help="What `train` or `export` made.")],
    data: Annotated[list[str], Argument(metavar="DATA...", help="Data with labels.")],
    group_by: Annotated[
        str | None, Option(metavar="COL", help="Add the AUC within each value, such as a user's.")
    ] = None,
    recall_at: Annotated[
        list[int] | None,
        Option(
            metavar="K",
            min=1,
            help="Rank to this depth (10; for two towers 1, 10, 100). Repeatable.",
        ),
    ] = None,
    skip_bad_rows: Annotated[
        bool, Option("--skip-bad-rows", help="Count and leave out rows that cannot be read.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    memory: MemorySize = None,
    spill: SpillFolder = None,
) -> None:
    """Measure a trained model: AUC, log loss and calibration, or RMSE."""
    import json

    from longtail.run.results import describe

    with open_scorer(run, memory, spill) as scorer:
        ks = recall_at or ()
        result = scorer.evaluate(data, group_by=group_by, ks=ks, skip_bad_rows=skip_bad_rows)
    if recall_at and not any(each.recall or each.ranking for each in result.metrics.values()):
        warnings.warn(
            "--recall-at was not used; recall needs two towers (--model dssm), and positive rows",
            LongtailWarning,
            stacklevel=1,
        )
    if as_json:
        print(json.dumps(result.summary()))
    else:
        print(f"On {result.rows:,} rows:", *describe(result), sep="\n  ")
