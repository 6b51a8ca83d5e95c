"""`longtail evaluate`."""

import warnings
from typing import Annotated, Any

from typer import Argument, Option

from longtail.cli.flags import AsJson, MemorySize, SkipBadRows, SpillFolder, open_scorer
from longtail.cli.output import aligned
from longtail.errors import LongtailWarning


def evaluate(
    run: Annotated[str, Argument(metavar="RUN|BUNDLE", help="What `train` or `export` made.")],
    data: Annotated[list[str], Argument(metavar="DATA...", help="Data with labels.")],
    by: Annotated[
        str | None, Option(metavar="COL", help="Add a line for each value of this column.")
    ] = None,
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
    skip_bad_rows: SkipBadRows = False,
    as_json: AsJson = False,
    memory: MemorySize = None,
    spill: SpillFolder = None,
) -> None:
    """Measure a trained model: AUC, log loss and calibration, or RMSE."""
    import json

    from longtail.evaluation.segments import evaluate_by
    from longtail.run.results import describe

    with open_scorer(run, memory, spill) as scorer:
        result, parts = evaluate_by(
            scorer, data, by, group_by=group_by, ks=recall_at or (), skip_bad_rows=skip_bad_rows
        )
    if recall_at and not any(each.recall or each.ranking for each in result.metrics.values()):
        warnings.warn(
            "--recall-at was not used; recall needs two towers (--model dssm), and positive rows",
            LongtailWarning,
            stacklevel=1,
        )
    if as_json:
        print(json.dumps(result.summary() | ({"by": by, "segments": parts} if by else {})))
        return
    print(f"On {result.rows:,} rows:", *describe(result), sep="\n  ")
    for label in result.metrics if by else ():
        print(f"\n{_table(str(by), label, parts)}")


def _table(by: str, label: str, segments: list[dict[str, Any]]) -> str:
    from longtail.run.results import shown, title

    lines = [[by, "label", "rows", *map(title, segments[0]["metrics"][label])]]
    for one in segments:
        figures = map(shown, one["metrics"][label].values())
        lines.append([one["value"] or "(missing)", label, f"{one['rows']:,}", *figures])
    return aligned(lines, "<<" + ">" * (len(lines[0]) - 2))
