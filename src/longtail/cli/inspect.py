"""`longtail inspect`."""

from collections.abc import Iterable
from typing import Annotated

from typer import Argument, Option

from longtail.cli.output import aligned
from longtail.errors import InvalidValueError


def inspect(
    run: Annotated[str, Argument(metavar="RUN|BUNDLE", help="What `train` or `export` made.")],
    table: Annotated[
        str | None, Option("--table", metavar="NAME", help="Only this table, or this feature's.")
    ] = None,
    key: Annotated[
        str | None, Option("--key", metavar="KEY", help="An id, as it is written in the data.")
    ] = None,
) -> None:
    """List a model's tables, or tell why an id is or is not in one."""
    if key is not None and table is None:
        raise InvalidValueError("--key needs --table; `longtail inspect RUN` lists the tables")
    if key == "":
        raise InvalidValueError("--key is empty, and an empty cell is no key; give an id")

    from longtail.bundle.directory import is_bundle

    print((_of_bundle if is_bundle(run) else _of_run)(run, table, key))


def _of_run(path: str, table: str | None, key: str | None) -> str:
    from longtail.evaluation import inspection
    from longtail.evaluation.runs import TrainedRun

    trained = TrainedRun(path)
    entries = inspection.find(trained.config, trained.model, table)
    if key is None:
        return aligned([inspection.HEADINGS, *map(inspection.summary, entries)], "<><>>>>>")
    return _facts(inspection.about_key(entry, key, trained.config.spec) for entry in entries)


def _of_bundle(path: str, table: str | None, key: str | None) -> str:
    from longtail.bundle.contents import HEADINGS, Contents

    contents = Contents(path, table)
    if key is None:
        return aligned([HEADINGS, *contents.summaries()], "<><>>")
    return _facts(contents.about_key(key))


def _facts(tables: Iterable[dict[str, str]]) -> str:
    return "\n\n".join(aligned(list(facts.items()), "<<") for facts in tables)
