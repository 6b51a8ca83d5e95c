"""`longtail compare`."""

from typing import Annotated

from typer import Argument, Option

from longtail.cli.flags import AsJson, SkipBadRows, open_scorer
from longtail.cli.output import aligned
from longtail.errors import InvalidValueError


def compare(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL MODEL...", help="Runs or bundles. The first is the base."),
    ],
    data: Annotated[
        list[str], Option("--data", metavar="DATA", help="Rows that none has learned. Repeatable.")
    ],
    skip_bad_rows: SkipBadRows = False,
    as_json: AsJson = False,
) -> None:
    """Measure models on the same rows, and tell which differences are more than noise."""
    if len(models) < 2:
        raise InvalidValueError("give two models or more; `longtail evaluate` measures one")

    import json

    from longtail.evaluation import comparison
    from longtail.run.results import shown, title

    scored, trained_rows = [], []
    for path in models:
        with open_scorer(path, None, None) as scorer:
            scored.append(scorer.row_by_row(data, skip_bad_rows=skip_bad_rows)[0])
            trained_rows.append(scorer.trained_rows)
    found = comparison.compare(models, scored, trained_rows)
    if as_json:
        print(json.dumps(found))
        return
    lines = [["label", "metric", "model", "value", "difference", "95% interval", ""]]
    for label, figures in found["models"][0]["metrics"].items():
        for name, entry in ((name, entry) for name in figures for entry in found["models"]):
            one = entry["metrics"][label][name]
            forms = ("{difference:+.4f}", "{low:+.4f} to {high:+.4f}")
            rest = [form.format(**one) if "low" in one else "" for form in forms]
            rest.append(one.get("verdict", ""))
            lines.append([label, title(name), entry["model"], shown(one["value"]), *rest])
    print(
        f"On {found['rows']:,} rows, beside the first model:", aligned(lines, "<<<>>><"), sep="\n"
    )
