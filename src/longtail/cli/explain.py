"""`longtail explain`."""

from typing import Annotated, Any

from typer import Argument, Option

from longtail.cli.flags import AsJson, MemorySize, SkipBadRows, SpillFolder, open_scorer
from longtail.cli.output import aligned

_MOST_CHARACTERS = 40


def explain(
    run: Annotated[str, Argument(metavar="RUN|BUNDLE", help="What `train` or `export` made.")],
    data: Annotated[list[str], Argument(metavar="DATA...", help="Rows that it has not learned.")],
    row: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Tell what moved this row's score. The first is 1."),
    ] = None,
    skip_bad_rows: SkipBadRows = False,
    as_json: AsJson = False,
    memory: MemorySize = None,
    spill: SpillFolder = None,
) -> None:
    """Tell which columns matter to a model, or what moved one row's score."""
    import json

    from longtail.evaluation.importance import explained

    with open_scorer(run, memory, spill) as scorer:
        found = explained(scorer, data, row, skip_bad_rows=skip_bad_rows)
    print(json.dumps(found) if as_json else _effects(found) if row else _importance(found))


def _importance(found: dict[str, Any]) -> str:
    lines = [("label", "column", "added loss", "95% interval", "")]
    for label, columns in found["importance"].items():
        for column, one in columns.items():
            note = "no clear effect" if one["low"] <= 0 <= one["high"] else ""
            interval = "{low:.5f} to {high:.5f}".format(**one)
            lines.append((label, column, f"{one['loss']:.5f}", interval, note))
    heading = f"The loss that shuffling each column adds, on {found['rows']:,} rows:"
    return f"{heading}\n{aligned(lines, '<<>><')}"


def _effects(found: dict[str, Any]) -> str:
    lines = [("label", "score", "column", "effect", "value")]
    for label, columns in found["effects"].items():
        for column, effect in columns.items():
            value = found["values"].get(column, "(not in the data)") or ""
            value = value[:_MOST_CHARACTERS] + "…" * (len(value) > _MOST_CHARACTERS)
            lines.append((label, f"{found['scores'][label]:.4f}", column, f"{effect:+.4f}", value))
    heading = f"How far each value of row {found['row']:,} moves its score, beside other rows':"
    same = [
        [f"The same in all rows, so not measured: {name}"] for name in found["same_in_all_rows"]
    ]
    return "\n".join([heading, aligned(lines, "<><><"), *(aligned([one], "<") for one in same)])
