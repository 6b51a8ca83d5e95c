"""Find the column that orders the rows."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from longtail.data.batch import Doubles
from longtail.data.features import Feature, Id, Timestamp, column_of
from longtail.data.inference.guess import guess_feature
from longtail.data.inference.profile import words_of
from longtail.data.inference.sample import Sample
from longtail.data.options import DataOptions
from longtail.errors import InvalidValueError

_TIME = re.compile(r"(unix|event|date|log)?time(stamp)?|ts|date|dt|ds|day|hour|at|epoch")
_OF_THE_EVENT = re.compile(
    rf"{_TIME.pattern}|on|unix|utc|local|[mun]?s|sec(ond)?s?|millis|event|created|log(ged)?|server"
    r"|client|request(ed)?|impression|imp|action|interaction|visit|served?|shown?|display(ed)?"
    r"|sent|seen|expos(ed|ure)|occurred"
)
_OF_AN_ACT = re.compile(  # Which may be the event, or else what came of it, or came before.
    rf"{_OF_THE_EVENT.pattern}|click(ed)?|view(ed)?|rat(ed|ing)|review|order|purchase|transaction"
)
_OF_SOMETHING_ELSE = re.compile(
    r"birth\w*|born|dob|sign(ed)?|signup|regist\w+|reg|join(ed)?|releas\w+|upload(ed)?|publi\w+"
    r"|expir\w+|launch(ed)?|install(ed)?|updated?|modified|first|last|prev(ious)?|next|due|since"
    r"|user|item|account|product|member|customer|video|movie"
)
_WHOSE_ACTION = re.compile(r"user (?=(inter)?action|event|visit)")
_MOST = 0.8
_YEAR = 365 * 86_400  # An earlier time stands for none.


def could_be_a_time(column: str) -> bool:
    """Whether a column that is left out of the model is worth reading, as it may order the rows."""
    return any(map(_TIME.fullmatch, words_of(column))) and _is_named(_OF_AN_ACT, column)


def with_time(options: DataOptions, sample: Sample, features: Mapping[str, Feature]) -> DataOptions:
    """Return the options with the time column and its format filled in.

    Args:
        features: what the sample's columns are, whether the model uses them or not.
    """
    stamps = {column_of(n, f): f for n, f in features.items() if isinstance(f, Timestamp)}
    if options.time is None:
        ids = [column_of(name, each) for name, each in features.items() if isinstance(each, Id)]
        found = _of_the_event(stamps, ids, sample, options.per_file)
        options = options.model_copy(update={"time": found or False})
    if not (column := options.time):
        return options
    format = options.time_format
    if format is None:
        kind = stamps.get(column) or guess_feature(column, sample.cells(column)).feature
        format = kind.format if isinstance(kind, Timestamp) else "number"
    options = options.model_copy(update={"time_format": format})
    if (times := sample.times(options.targets)) is not None and np.isnan(times).mean() > 0.5:
        raise InvalidValueError(
            f"most cells of {column!r} are neither times nor numbers, so it cannot order the rows; "
            "choose another --time, or set data.time_format in the codes of strptime"
        )
    return options


def _of_the_event(
    stamps: Mapping[str, Timestamp], ids: list[str], sample: Sample, per_file: Collection[str]
) -> str | None:
    """The finest of the columns that could be the event's time, if they agree on the order."""
    times = {column: sample.seconds(column, each.format) for column, each in stamps.items()}
    likely = [
        column
        for column, seconds in times.items()
        if (np.abs(seconds) > _YEAR).mean() >= _MOST and np.nanmin(seconds) < np.nanmax(seconds)
        if not any(map(_OF_SOMETHING_ELSE.fullmatch, _words(column)))
        and not _belongs_to_an_id(column, seconds, ids, sample)
    ]
    likely = [column for column in likely if column not in per_file] or likely
    for names in (_OF_THE_EVENT, _OF_AN_ACT):
        if named := [column for column in likely if _is_named(names, column)]:
            likely = named
    finest = max(likely, key=lambda column: len(np.unique(times[column])), default=None)
    agree = finest and all(_agree(times[finest], times[other]) for other in likely)
    return finest if agree else None


def _words(column: str) -> list[str]:
    return _WHOSE_ACTION.sub("", " ".join(words_of(column))).split()


def _is_named(names: re.Pattern[str], column: str) -> bool:
    return bool(words := _words(column)) and all(map(names.fullmatch, words))


def _belongs_to_an_id(column: str, seconds: Doubles, ids: list[str], sample: Sample) -> bool:
    """Whether it is the same in all rows of a user or an item, as the day that it was added is."""
    if _is_named(_OF_AN_ACT, column) and "created" not in words_of(column):
        return False
    for name in ids:
        if {"session", "request", "impression", "order", "query"} & set(words_of(name)):
            continue
        if (cells := sample.text(name)) is None:
            continue
        order = np.argsort(codes := cells.dictionary_encode().indices.to_numpy(), kind="stable")
        again = np.diff(codes[order]) == 0
        if again.mean() > 0.3 and (np.diff(seconds[order])[again] == 0).mean() > 0.99:
            return True
    return False


def _agree(finer: Doubles, other: Doubles) -> bool:
    both = np.isfinite(finer) & np.isfinite(other)
    ranks = np.argsort(np.argsort([finer[both], other[both]], kind="stable"))
    in_order = other[both][np.argsort(finer[both])]
    return bool((np.diff(in_order) >= 0).all() or np.corrcoef(ranks[0], ranks[1])[0, 1] > 0.9)
