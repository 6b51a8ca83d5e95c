"""Complete the features, the labels and the rules of reading from an even sample of the data."""

import contextlib
import dataclasses
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.batch import Batch, Doubles
from longtail.data.cells import is_text
from longtail.data.context.sides import Side
from longtail.data.context.spec import HISTORY, Join
from longtail.data.features import Feature, FeatureSpec, Id, IdList, Number, Timestamp
from longtail.data.features.near_duplicate_ids import twins
from longtail.data.formats.dialect import JUDGED_RECORDS, find_decimal
from longtail.data.formats.options import CRITEO_IDS, CRITEO_NUMBERS
from longtail.data.inference import columns, relations
from longtail.data.inference.columns import check_width
from longtail.data.inference.declared import declared_feature
from longtail.data.inference.event_time import could_be_a_time, with_time
from longtail.data.inference.fitting import fitted, usual_value
from longtail.data.inference.guess import Guess, guess_feature, lost_quantity, rounded_ids
from longtail.data.inference.joining import Joining
from longtail.data.inference.labels import check_positives, completed_labels
from longtail.data.inference.leakage import Suspect, leak_warnings, suspects
from longtail.data.inference.offer import Offer
from longtail.data.inference.sample import Sample, part_to_parse
from longtail.data.inference.summarize import summarize
from longtail.data.options import DataOptions
from longtail.data.source import Source
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.settings import checked

_FEWEST_TO_BE_CONSTANT = 100


@dataclasses.dataclass(frozen=True)
class Inference:
    """What was made of the data.

    Attributes:
        reasons: by feature, why it has its kind.
        uses: by column that is no feature, its use, a colon and the reason.
        options: the given ones, completed.
        source: the given one, read by the completed options.
        sample: encoded rows from all over it. Their histories are empty.
        sides: each side table, or the join of a warm start that has it stored.
        notes: on how those match.
    """

    spec: FeatureSpec
    reasons: dict[str, str]
    uses: dict[str, str]
    options: DataOptions
    source: Source
    sample: Batch
    suspects: list[Suspect]
    sides: Sequence[Side | Join]
    notes: Sequence[str]


def resolve(
    options: DataOptions,
    source: Source,
    given: Mapping[str, Feature] | None = None,
    inherited: Mapping[str, Feature] | None = None,
    *,
    complete: bool = False,
    ends: bool = True,
    optional: Collection[str] = (),
    needed: Collection[str] | None = None,
    tables: Sequence[Joining] = (),
    attends: bool = False,
) -> Inference:
    """Make a feature of each column that is not a label, the weight, left out or spoken for.

    What `given` says of a feature is kept, then what `inherited` says, and the rest is inferred.
    Only the given columns must exist. A bad cell in the sample is reported now, before training.

    Args:
        complete: the given features are all that there are, and are fitted.
        ends: False if the source is only the first rows of a stream.
        optional: columns that the options inherited, and that the source may lack.
        needed: if not None, the only features that are kept even if they are constant.
        tables: those of `options.join`.
        attends: whether the model has a use for lists beside the history.
    """
    if source.found and not options.default_header:
        options = options.model_copy(update=source.found)
        source = source.without((), options.reading)
    part = part_to_parse(source)
    source.find_all_columns(part)
    options = _without_absent(options, source, optional)
    source.require(options.targets.columns)
    options = (offer := Offer(source, options, tables)).options
    uses = columns.left_out(offer, offer.narrowed(options), optional)
    if options.is_events and not options.only:
        unread = "a next-item model reads only joined columns"
        uses = {name: use.replace("not in --only", unread) for name, use in uses.items()}
    known = columns.spoken_for(offer, uses, *offer.with_history(given or {}, inherited or {}))
    free = [] if complete else columns.free_columns(offer, uses, known)
    check_width(offer, free)
    read = [column for name in known for column in columns.columns_of(name, known)]
    aside = [n for n in offer.own(uses) if could_be_a_time(n)] if options.time is None else []
    sample = offer.sample([*options.targets.columns, *read, *free, *aside], part)
    options = completed_labels(_with_decimal(options, sample), sample)
    labels = sample.labels(options.targets)
    guesses = _guesses(sample, free, labels, named := offer.named_ids(free))
    every = {**dict(_readable(sample, aside)), **known, **guesses}
    if "per_file" not in options.model_fields_set:
        per_file = tuple(filter(sample.is_per_input, offer.own(sample.columns)))
        options = options.model_copy(update={"per_file": per_file})
    own = [
        name for name in every if sample.added.keys().isdisjoint(columns.columns_of(name, every))
    ]
    options = with_time(options, sample, {name: every[name].feature for name in own})
    if time := options.time and source.find(options.time):
        uses[time] = "time: orders the rows"
        if time in guesses and not isinstance(guesses[time].feature, Timestamp) and len(every) > 1:
            del guesses[time]

    def fit(name: str, guess: Guess) -> Guess:
        if complete or (guess.reason.startswith(columns.INHERITED) and guess.feature.fitted):
            return guess
        return guess._replace(feature=fitted(name, guess.feature, sample, labels, ends=ends))

    every = known | guesses
    order = columns.in_order(offer, list(every), list(inherited or ()), inferring=bool(free))
    chosen = {name: fit(name, every[name]) for name in order}
    rows = sample.encode(spec := _spec(chosen), options.targets)
    check_positives(options, sample, rows)
    idle = [] if needed is None else _constant(spec, rows, guesses.keys() - {*needed, *named})
    if len(idle) < len(chosen):
        uses = dict.fromkeys(idle, f"left out: the same in {len(rows):,} rows") | uses
        chosen = {name: guess for name, guess in chosen.items() if name not in idle}
    free_lists = ((name, chosen[name].feature) for name in chosen if name in guesses)
    lists = [n for n, each in free_lists if isinstance(each, IdList) and each.pooling != "sum"]
    chosen |= relations.find_histories(spec, lists, rows, chosen)
    if not complete:
        chosen |= relations.find_aligned(chosen, spec, rows)
    chosen |= offer.riders(_spec(chosen), sample, attends)
    if _spec(chosen) != spec:
        rows = sample.encode(spec := _spec(chosen), options.targets)
    options, uses = _with_uses(offer.settled(options, spec), uses, spec, offer)
    empty = {name for name, side in sample.added.items() if side is None}
    summaries = summarize(spec, options.targets, sample, rows).items()
    options = options.with_summaries(
        {n: s for n, s in summaries if not empty & {*spec.columns_of(n)}}
    )
    guesses = {name: guess for name, guess in guesses.items() if name in chosen}
    unsure = [name for name in chosen if columns.GIVEN not in chosen[name].reason]
    leaks = suspects(spec, options.targets, rows, unsure)
    for message in (*_misreadings(guesses), *leak_warnings(spec, rows, guesses, leaks)):
        warnings.warn(message, LongtailWarning, stacklevel=2)
    reasons = {name: _reason(name, guess, time) for name, guess in chosen.items()}
    if options.has_history and HISTORY in empty:
        reasons[HISTORY] = f"each {options.user}'s latest {options.item} values, from earlier times"
    if options.reading != source.reading and options.default_decimal:
        source = source.without((), options.reading)
    return Inference(spec, reasons, uses, options, source, rows, leaks, offer.sides, offer.notes)


def _spec(chosen: Mapping[str, Guess]) -> FeatureSpec:
    return checked(FeatureSpec, features={name: guess.feature for name, guess in chosen.items()})


def _without_absent(options: DataOptions, source: Source, optional: Collection[str]) -> DataOptions:
    named = {key: getattr(options, key) for key in ("weight", "group", "time")}
    absent = [key for key, name in named.items() if name in optional and not source.find(name)]
    if "weight" in absent:
        message = f"{source} has no column {options.weight!r}, so its rows are not weighted"
        warnings.warn(message, LongtailWarning, stacklevel=2)
    return options.model_copy(update=dict.fromkeys(absent))


def _with_decimal(options: DataOptions, sample: Sample) -> DataOptions:
    """With the mark that the data shows anywhere, which then holds for the rest of the sample."""
    if options.decimal:
        return options
    mark = sample.decimal or find_decimal(_marked_cells(sample), None)
    sample.assume(mark := mark or options.default_decimal)
    return options.model_copy(update={"default_decimal": mark})


def _marked_cells(sample: Sample) -> Iterator[list[str]]:
    """From each column of text, some of the cells that have a comma or a point."""
    for name in sample.chunks[0].cells.schema.names:
        cells: list[str] = []
        for part in (part for part in sample.cells(name) if _may_have_marks(part)):
            with contextlib.suppress(pa.ArrowInvalid):
                marked = part.filter(pc.match_substring_regex(part, "[.,]"))
                cells += marked[:: len(marked) // JUDGED_RECORDS + 1].cast(pa.string()).to_pylist()
        yield cells


def _may_have_marks(cells: pa.Array) -> bool:
    """A search of the bytes, which is far quicker than one of each cell."""
    text = bytes(cells.buffers()[-1] or b"") if is_text(cells.type) else b""
    return b"." in text or b"," in text


def _guesses(
    sample: Sample, names: Sequence[str], labels: Doubles, settled: Mapping[str, Guess]
) -> dict[str, Guess]:
    guesses = {
        name: settled.get(name)
        or relations.reconsidered(name, _guess(name, sample), sample, labels)
        for name in names
    }
    guesses |= relations.find_codes(guesses)
    pairs = list(relations.find_weights(guesses, sample))
    for name, weights in pairs:
        feature = guesses[name].feature.model_copy(update={"weights": weights})
        guesses[name] = Guess(feature, f"{guesses[name].reason}, weighted by {weights}")
    return {name: guesses[name] for name in guesses if name not in dict(pairs).values()}


def _guess(column: str, sample: Sample) -> Guess:
    if sample.source.format == "criteo" and column in CRITEO_NUMBERS + CRITEO_IDS:
        return Guess(Number() if column in CRITEO_NUMBERS else Id(), "the criteo format")
    try:
        if declared := sample.origin(column).declared(column):
            return declared_feature(column, declared, sample.cells(column), sample.decimal)
        return guess_feature(column, sample.cells(column), sample.decimal)
    except InvalidValueError as error:
        raise InvalidValueError(f"{sample.origin(column)}: {error}") from None


def _readable(sample: Sample, names: Sequence[str]) -> Iterator[tuple[str, Guess]]:
    """A column may have been left out because it cannot be read."""
    for name in names:
        with contextlib.suppress(InvalidValueError):
            yield name, _guess(name, sample)


def _constant(spec: FeatureSpec, rows: Batch, names: Collection[str]) -> list[str]:
    """Training would teach nothing about any other value of these, and yet that would count."""

    def is_constant(name: str) -> bool:
        hashes, feature = spec.hashes_of(name, rows), spec.features[name]
        if isinstance(feature, Timestamp):  # Such as one day's, with a few rows of the next.
            return usual_value(hashes) is not None
        return not np.ptp(hashes) and not getattr(feature, "weighted", False)

    enough = len(rows) >= _FEWEST_TO_BE_CONSTANT
    return [name for name in spec.features if enough and name in names and is_constant(name)]


def _with_uses(
    options: DataOptions, uses: dict[str, str], spec: FeatureSpec, source: Offer
) -> tuple[DataOptions, dict[str, str]]:
    """The options with what the features leave unread, and the use of every other column."""
    readers = {source.find(c): name for name in spec.features for c in spec.columns_of(name)}
    read = {*readers, *map(source.find, options.targets.columns), *options.context.keys}
    uses = uses | dict.fromkeys(options.context.keys, "key: to look up by")
    unused = tuple(name for name in source.columns if name not in read)
    named = set(map(source.find, spec.features))
    uses = {
        name: f"read: by {readers[name]}" if name in readers else uses.get(name, "left out: unused")
        for name in source.columns
        if name not in named
    }
    return options.model_copy(update={"unused": unused}), uses


def _misreadings(guesses: Mapping[str, Guess]) -> Iterator[str]:
    for name, guess in guesses.items():
        yield from (*lost_quantity(name, guess), *rounded_ids(name, guess))
        if isinstance(guess.feature, Id) and guess.profile:
            yield from twins(name, guess.profile.text)


def _reason(name: str, guess: Guess, time: object) -> str:
    feature, padding = guess.feature, getattr(guess.feature, "padding", False)
    notes = {
        "each value has a vector too": getattr(feature, "codes", False),
        f"{padding!r} is filler": padding is not False,
        "orders the rows": name == time,
    }
    return "; ".join([guess.reason, *(note for note in notes if notes[note])])
