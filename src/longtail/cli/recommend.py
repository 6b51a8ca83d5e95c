"""`longtail recommend` and `longtail similar`."""

import csv
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from longtail.cli.flags import check_apart, open_scorer
from longtail.errors import InvalidValueError, LongtailWarning

if TYPE_CHECKING:
    import pyarrow as pa

    from longtail.serving.retrieval.retriever import Recommendations, Retriever

Model = Annotated[str, Argument(metavar="RUN|BUNDLE", help="A model trained with no --label.")]
K = Annotated[int, Option("-k", metavar="N", help="How many items.")]

_USERS_AT_ONCE = 2048


def recommend(
    model: Model,
    data: Annotated[list[str] | None, Argument(metavar="[DATA...]", help="Lists users.")] = None,
    user: Annotated[list[str] | None, Option(metavar="ID", help="A user. Repeatable.")] = None,
    history: Annotated[
        str | None,
        Option(
            metavar="ID,ID", help="Recommend after these items, the oldest first. A line of CSV."
        ),
    ] = None,
    k: K = 10,
    include_seen: Annotated[
        bool, Option("--include-seen", help="Allow the items that the user has had.")
    ] = False,
    out: Annotated[
        str | None, Option(metavar="FILE", help="A .csv, .tsv or .parquet file or URL, not stdout.")
    ] = None,
) -> None:
    """Write each user's best items as CSV. With no user, or an unknown one, the popular items."""
    import numpy as np

    from longtail.data.formats.write import write_file, write_text

    if data and (user or history is not None):
        raise InvalidValueError("DATA lists the users, so leave out --user and --history")
    if out:
        check_apart(out, data or ())
    with open_scorer(model, None, None) as scorer:
        retriever, met = scorer.retriever, set[int]()
        names = retriever.user, "rank", retriever.item, "score"

        def batches() -> Iterator["pa.RecordBatch"]:
            items = None if history is None else _history(history, retriever)
            users: list[Any] = [] if data else [*user] if user else [None]
            options: dict[str, Any] = {"history": items, "k": k, "include_seen": include_seen}
            yield _batch(names, users, [retriever.recommend(one, **options) for one in users])
            for written, batch in scorer.users_in(data) if data else ():
                keys, firsts = np.unique(batch.keys, return_index=True)
                firsts = np.sort(firsts[[key not in met for key in keys.tolist()]])
                met.update(keys.tolist())
                new = np.flatnonzero(np.diff(batch.offsets))[firsts]
                for rows in np.split(new, range(_USERS_AT_ONCE, len(new), _USERS_AT_ONCE)):
                    lists = retriever.recommend_all(*batch.take(rows).bag(0)[:2], k, include_seen)
                    yield _batch(names, written.take(rows).to_pylist(), lists)

        write_file(batches(), out) if out else write_text(batches(), sys.stdout)


def similar(
    model: Model,
    items: Annotated[list[str], Argument(metavar="ITEM...", help="Items' ids.")],
    k: K = 10,
) -> None:
    """Write the items most like each of these as CSV. Scores are cosines."""
    from longtail.data.formats.write import write_text

    with open_scorer(model, None, None) as scorer:
        retriever = scorer.retriever
        lists = [retriever.similar(item, k=k) for item in items]
        names = "like", "rank", retriever.item, "score"
        write_text(iter([_batch(names, items, lists)]), sys.stdout)


def _history(line: str, retriever: "Retriever") -> list[str]:
    """Reads `--history`, and warns of the items that the model does not know."""
    try:
        rows = csv.reader(line.splitlines(), skipinitialspace=True, strict=True)
        items = [item for row in rows for cell in row if (item := cell.strip())]
    except csv.Error as error:
        raise InvalidValueError(f"--history is no line of CSV: {error}") from None
    known = retriever.recommend(
        history=items, candidates=items, k=len(items) or 1, include_seen=True
    )
    if unknown := sorted(set(items) - set(map(str, known.items))):
        warnings.warn(
            f"the model does not know {len(unknown):,} of --history's items, such as "
            f"{unknown[0][:200]!r}; put an id that has a comma in double quotes",
            LongtailWarning,
            stacklevel=2,
        )
    return items


def _batch(
    names: Sequence[str], asked: Sequence[Any], lists: Iterable["Recommendations"]
) -> "pa.RecordBatch":
    import pyarrow as pa

    rows = [
        (None if who is None else str(who), rank, str(item), score)
        for who, found in zip(asked, lists, strict=True)
        for rank, (item, score) in enumerate(zip(*found, strict=True), 1)
    ]
    kinds = pa.string(), pa.int64(), pa.string(), pa.float32()
    columns = [pa.array([row[n] for row in rows], kind) for n, kind in enumerate(kinds)]
    return pa.record_batch(columns, list(names))
