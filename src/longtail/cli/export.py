"""`longtail export`."""

from typing import Annotated

from typer import Argument, Option


def export(
    run: Annotated[str, Argument(metavar="RUN", help="The folder or URL that `train` made.")],
    out: Annotated[
        str, Option(metavar="BUNDLE", help="A new folder or URL, or a bundle to add a version to.")
    ],
    quantize: Annotated[
        str | None, Option(metavar="int8|float16", help="Store the tables' rows in fewer bits.")
    ] = None,
    dense: Annotated[
        str,
        Option(
            metavar="float32|bfloat16|int8", help="What the network's large layers multiply in."
        ),
    ] = "float32",
    join: Annotated[
        list[str] | None,
        Option(metavar="[KEY=]FILE", help="A newer edition of a joined table. Repeatable."),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(
            "--data", metavar="DATA", help="Compare run and bundle on labelled rows. Repeatable."
        ),
    ] = None,
    tabulate: Annotated[
        bool, Option("--tabulate", help="Replace the numbers' nets with tables of polynomials.")
    ] = False,
) -> None:
    """Write a run's best model as a bundle, to serve without torch."""
    from longtail.exporting.command import export_run

    lines = export_run(
        run, out, quantize, data or (), tabulate=tabulate, join=join or (), dense=dense
    )
    for line in lines:
        print(line, flush=True)
