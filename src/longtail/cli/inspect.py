"""`longtail inspect`."""

from typing import Annotated

from typer import Argument, Option

from longtail.cli.output import aligned
from longtail.errors import InvalidValueError


def inspect(
    run: Annotated[str, Argument(metavar="RUN", help="The folder that `train` made.")],
    table: Annotated[
        str | None, Option("--table", metavar="NAME", help="Only this table, or this feature's.")
    ] = None,
    key: Annotated[
        str | None, Option("--key", metavar="KEY", help="An id, as it is written in the data.")
    ] = None,
) -> None:
    """List a run's tables, or tell why an id is or is not in one."""
    if key is not None and table is None:
        raise InvalidValueError("--key needs --table; `longtail inspect RUN` lists the tables")

    from longtail.evaluation import inspection
    from longtail.evaluation.runs import TrainedRun

    trained = TrainedRun(run)
    entries = inspection.find(trained.config, trained.model, table)
    if key is None:
        print(aligned([inspection.HEADINGS, *map(inspection.summary, entries)], "<><>>>>>"))
    else:
        spec = trained.config.spec
        reports = [list(inspection.about_key(entry, key, spec).items()) for entry in entries]
        print("\n\n".join(aligned(report, "<<") for report in reports))
