"""Which columns a model's scores depend on, found by giving each the values of other rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from longtail.data.batch import Batch
from longtail.data.context.spec import HISTORY, ContextSpec
from longtail.data.context.stitching import Stitcher, places_in
from longtail.data.features import Cross, FeatureSpec, IdList, column_of
from longtail.errors import InvalidValueError
from longtail.evaluation.scored import Estimate, Scored, deviations_for
from longtail.evaluation.scorer import Scorer
from longtail.evaluation.values import features_by_column

_MOST_ROWS, _STAND_INS = 50_000, 500
_SHUFFLES_OF_A_ROW = 32  # More columns share the rows out, so time does not grow as their square.
_FEWEST_ROWS = 1000


def explained(
    scorer: Scorer, data: Sequence[Any], row: int | None = None, *, skip_bad_rows: bool = False
) -> dict[str, Any]:
    """Gives what `longtail explain --json` prints."""
    if scorer.context.catalogue:
        raise InvalidValueError(
            "a next-item model has no columns to shuffle; see what it does with `longtail similar` "
            "and `longtail recommend --history`"
        )
    if row is None:
        return _importance(scorer, data, skip_bad_rows)
    return _effects(scorer, data, row, skip_bad_rows)


def _importance(scorer: Scorer, data: Sequence[Any], skip_bad_rows: bool) -> dict[str, Any]:
    columns = features_of_columns(scorer.spec, scorer.context)
    pairs = scorer.labelled(data, skip_bad_rows=skip_bad_rows)
    rows = even_sample((batch for _, batch in pairs), _MOST_ROWS)
    if len(rows) < 2:
        raise InvalidValueError("a column cannot be shuffled in one row; give more rows")
    count = min(len(rows), max(len(rows) * _SHUFFLES_OF_A_ROW // len(columns), _FEWEST_ROWS))
    before = scorer.scored(rows := rows[:count])
    return {
        "rows": count,
        "importance": added_losses(scorer.scored, rows, before, scorer.spec, columns),
    }


def added_losses(
    score: Callable[[Batch], dict[str, Scored]],
    rows: Batch,
    before: Mapping[str, Scored],
    spec: FeatureSpec,
    columns: dict[str, list[str]],
) -> dict[str, dict[str, dict[str, float]]]:
    """Gives, by label, the loss that shuffling each column adds and its interval, largest first.

    Args:
        rows: in a random order.
        before: their scores.
    """
    others = rows.take(np.roll(np.arange(len(rows)), 1))
    deviations, losses = deviations_for(len(columns)), {n: x.losses() for n, x in before.items()}
    found: dict[str, dict[str, dict[str, float]]] = {label: {} for label in before}
    for column, mixed in _with_values_of(others, rows, spec, columns):
        for label, after in score(mixed).items():
            added = Estimate.mean(after.losses() - losses[label], after.weights)
            loss, reach = added.value, deviations * added.error
            found[label][column] = {"loss": loss, "low": loss - reach, "high": loss + reach}
    return {n: dict(sorted(of.items(), key=lambda x: -x[1]["loss"])) for n, of in found.items()}


def _effects(
    scorer: Scorer, data: Sequence[Any], number: int, skip_bad_rows: bool
) -> dict[str, Any]:
    """Gives one row's scores, and how much higher each column makes them than other rows' values.

    Args:
        number: the row's, from 1.
    """
    columns, own, values, seen = features_of_columns(scorer.spec, scorer.context), None, {}, 0

    def watched() -> Iterator[Batch]:
        nonlocal own, values, seen
        for cells, batch in scorer.unlabelled(data, columns, skip_bad_rows=skip_bad_rows):
            if seen < number <= seen + len(batch):
                at = number - seen - 1
                own, values = batch[at : at + 1], {n: x[at].as_py() for n, x in cells.items()}
            seen += len(batch)
            yield batch

    others = even_sample(watched(), _STAND_INS)
    if own is None:
        raise InvalidValueError(f"there is no row {number:,}; the rows are 1 to {seen:,}")
    if seen < 2:
        raise InvalidValueError(
            "a row is explained beside other rows' values; give a file that has usual rows too"
        )
    told = features_by_column(scorer.spec)
    for join in scorer.context.joins:
        for column in (name for name in join.columns if name in told and name not in values):
            values[column] = scorer.reader_of(column)(own)[0].as_py()
    scores, both = scorer.scores(own)[0], Batch.concatenate([own, others])
    same = [
        column
        for column, names in columns.items()
        if not any(np.ptp(scorer.spec.hashes_of(name, both)) for name in names)
    ]
    columns = {column: names for column, names in columns.items() if column not in same}
    mixed = _with_values_of(others, own.repeated(len(others)), scorer.spec, columns)
    moved = {name: (scores - scorer.scores(rows).mean(axis=0)).tolist() for name, rows in mixed}
    return {
        "row": number,
        "values": values,
        "same_in_all_rows": same,
        "scores": dict(zip(scorer.labels, scores.tolist(), strict=True)),
        "effects": {
            label: dict(sorted(((n, x[i]) for n, x in moved.items()), key=lambda x: -abs(x[1])))
            for i, label in enumerate(scorer.labels)
        },
    }


def features_of_columns(spec: FeatureSpec, context: ContextSpec) -> dict[str, list[str]]:
    """Lists the features of each column. Lists that run side by side go under the first."""
    found: dict[str, list[str]] = {}
    firsts: dict[object, str] = {}
    for name, feature in spec.features.items():
        column = name if isinstance(feature, Cross) else column_of(name, feature)
        if name in context.lists:
            column = HISTORY
        elif isinstance(feature, IdList) and feature.aligned:
            column = firsts.setdefault(feature.aligned, column)
        found.setdefault(column, []).append(name)
    return found


def _with_values_of(
    others: Batch, rows: Batch, spec: FeatureSpec, columns: dict[str, list[str]]
) -> Iterator[tuple[str, Batch]]:
    """Yields the rows once for each column, with that column's features from `others`."""
    places = [places_in(number, spec.features) for number in range(2)]
    for column, names in columns.items():
        wanted = [places[name in names][name] for name in spec.features]
        yield column, Stitcher(wanted, spec.weighted)([rows, others])


def even_sample(batches: Iterable[Batch], most: int) -> Batch:
    """Draws up to so many rows evenly, in a random order."""
    parts: list[Batch] = []
    lots, bound, rng = [np.empty(0)], 1.0, np.random.default_rng(0)

    def thin() -> None:
        kept = np.argsort(every := np.concatenate(lots))[:most]
        parts[:], lots[:] = [Batch.concatenate(parts).take(kept)], [every[kept]]

    for batch in batches:
        rows = np.flatnonzero((drawn := rng.random(len(batch))) < bound)
        if len(rows) > most:
            rows = rows[np.argpartition(drawn[rows], most)[:most]]
        parts.append(batch.take(rows))
        lots.append(drawn[rows])
        if sum(map(len, lots)) > 2 * most:
            thin()
            bound = lots[0][-1]
    thin()
    return parts[0]
