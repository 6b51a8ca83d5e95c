"""Complete the features and the labels from a bounded sample of the data."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from longtail.data import relations
from longtail.data.batch import Batch
from longtail.data.doubts import doubts
from longtail.data.features import (
    Cross,
    Feature,
    FeatureSpec,
    Id,
    IdList,
    Number,
    Vector,
    column_of,
)
from longtail.data.guess import Guess, guess_feature, lost_quantity, rounded_ids
from longtail.data.labels import check_positives, completed_labels
from longtail.data.lookalikes import twins
from longtail.data.options import DataOptions
from longtail.data.profile import Profile, as_text
from longtail.data.reading import CRITEO_IDS, CRITEO_NUMBERS
from longtail.data.sample import Sample
from longtail.data.settings import checked, suggest
from longtail.data.source import Source
from longtail.data.width import check_width
from longtail.errors import InvalidValueError, LongtailWarning

_ROW_INDEX = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # As pandas writes its index.
_USUAL_LENGTH = 50


class Inference(NamedTuple):
    """The spec, by feature the reason for its kind, the completed options, and the sample."""

    spec: FeatureSpec
    reasons: dict[str, str]
    options: DataOptions
    sample: Batch


def resolve(
    options: DataOptions,
    source: Source,
    given: Mapping[str, Feature] | None = None,
    inherited: Mapping[str, Feature] | None = None,
    *,
    complete: bool = False,
) -> Inference:
    """Make a feature of each column that is not a label, the weight, ignored or spoken for.

    What `given` says of a feature is kept, then what `inherited` says, and the rest is inferred,
    unless those are `complete`. Only the given columns must exist.
    A bad cell in the sample is reported now, before training.
    """
    source.require(options.targets.columns)
    taken = _left_out(source, options)
    given = {n: f for n, f in (given or {}).items() if source.find(n) not in taken or _is_view(f)}
    known = _known(source, taken, given, inherited or {})
    free = [] if complete else _free_columns(source, taken, known)
    check_width(source, free)
    read = [column for name in known for column in _columns(name, known)]
    sample = Sample(source, [*options.targets.columns, *read, *free])
    guesses = _guesses(sample, free)
    order = _order(source, [*known, *guesses], list(inherited or ()), inferring=bool(free))
    chosen = {name: _fitted(name, (known | guesses)[name], sample) for name in order}
    options = completed_labels(options, sample)
    spec = _spec(chosen)
    rows = sample.encode(spec, options.targets)
    check_positives(options, sample, rows)
    lists = [name for name in guesses if isinstance(chosen[name].feature, IdList)]
    ids = {n: g.profile.text for n, g in guesses.items() if isinstance(g.feature, Id) and g.profile}
    alike = (message for name, values in ids.items() for message in twins(name, values))
    lost = (m for pair in guesses.items() for m in (*lost_quantity(*pair), *rounded_ids(*pair)))
    for message in (*lost, *doubts(spec, options.targets, rows, guesses), *alike):
        warnings.warn(message, LongtailWarning, stacklevel=2)
    chosen |= relations.find_histories(spec, lists, rows)
    reasons = {name: guess.reason for name, guess in chosen.items()}
    return Inference(_spec(chosen), reasons, options, rows)


def _spec(chosen: Mapping[str, Guess]) -> FeatureSpec:
    return checked(FeatureSpec, features={name: guess.feature for name, guess in chosen.items()})


def _left_out(source: Source, options: DataOptions) -> set[str | None]:
    """The columns that are no features, as the source spells them."""
    ignored: set[str | None] = set()
    for name in options.ignore:
        found = source.find(name)
        within = [found] if found else [c for c in source.columns if c.startswith(f"{name}.")]
        if not within and name not in source.columns:
            hint = suggest(name, source.columns)
            raise InvalidValueError(f"{source} has no column {name!r} to ignore; {hint}")
        ignored.update(within)
    named = [*options.labels, *([] if options.weight is None else [options.weight])]
    return (ignored | set(map(source.find, named))) - {None}


def _is_view(feature: Feature) -> bool:
    """Whether it names its columns itself, so that its own name is not a column's."""
    return isinstance(feature, Cross) or feature.column is not None


def _columns(name: str, known: Mapping[str, Guess]) -> list[str]:
    feature = known[name].feature if name in known else Id()
    if isinstance(feature, Cross):
        return [part for part in feature.columns if part not in known]
    weights = getattr(feature, "weights", None)
    return [column_of(name, feature), *([] if weights is None else [weights])]


def _known(
    source: Source,
    taken: set[str | None],
    given: Mapping[str, Feature],
    inherited: Mapping[str, Feature],
) -> dict[str, Guess]:
    old = {name: Guess(feature, "inherited") for name, feature in inherited.items()}
    gone = {None, *taken}
    known = {n: old[n] for n in old if not gone & set(map(source.find, _columns(n, old)))}
    for name, (feature, *_) in list(known.items()):
        parts = feature.columns if isinstance(feature, Cross) else ()
        if any(part in old and part not in known for part in parts):
            del known[name]
    for name, feature in given.items():
        if name not in known or known[name].feature.kind != feature.kind:
            known[name] = Guess(feature, "set in the config")
            continue
        changes = {key: getattr(feature, key) for key in feature.model_fields_set}
        if (changed := inherited[name].model_copy(update=changes)) != inherited[name]:
            known[name] = Guess(changed, "inherited, and set in the config")
    source.require([column for name in known for column in _columns(name, known)])
    return known


def _free_columns(source: Source, taken: set[str | None], known: Mapping[str, Guess]) -> list[str]:
    own = (name for name, guess in known.items() if not isinstance(guess.feature, Cross))
    used = {*taken, *known, *(source.find(c) for name in own for c in _columns(name, known))}
    free = [name for name in source.columns if name not in used and not _ROW_INDEX.fullmatch(name)]
    if free or known:
        return free
    raise InvalidValueError(f"{source} has only labels and ignored columns; a model needs features")


def _order(source: Source, names: list[str], first: list[str], *, inferring: bool) -> list[str]:
    """Inherited features keep their order, and so do those of a complete config."""
    if inferring:
        places = {name: place for place, name in enumerate(source.columns)}
        names = sorted(names, key=lambda name: places.get(name, len(places)))
    return sorted(names, key=lambda name: first.index(name) if name in first else len(first))


def _guesses(sample: Sample, columns: Sequence[str]) -> dict[str, Guess]:
    guesses = {name: _guess(name, sample) for name in columns}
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
        return guess_feature(column, sample.cells(column), sample.decimal)
    except InvalidValueError as error:
        raise InvalidValueError(f"{sample.source}: {error}") from None


def _fitted(name: str, guess: Guess, sample: Sample) -> Guess:
    """With whatever was left unsaid."""
    feature = guess.feature
    if isinstance(feature, Number) and not feature.fitted:
        feature = feature.fit(sample.numbers(column_of(name, feature)))
    if isinstance(feature, IdList) and not feature.fitted:
        feature = feature.model_copy(update={"max_length": _USUAL_LENGTH})
    if isinstance(feature, IdList | Vector) and guess.reason == "set in the config":
        feature = _with_layout(name, feature, sample)
    return guess._replace(feature=feature)


def _with_layout(name: str, feature: IdList | Vector, sample: Sample) -> Feature:
    column = column_of(name, feature)
    if "separator" not in feature.model_fields_set:
        # Under a list's name, a comma is never taken for part of a number.
        found = guess_feature("list", sample.cells(column)).feature
        feature = feature.model_copy(update={"separator": getattr(found, "separator", "|")})
    if isinstance(feature, Vector) and feature.size is None:
        cells = Profile([*map(as_text, sample.cells(column))], sample.decimal)
        sizes = cells.items(feature.separator)[1]
        feature = feature.model_copy(update={"size": int(np.max(sizes, initial=1))})
    return feature
