"""Complete a feature spec from a bounded sample of the data."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from longtail._core import features as core
from longtail.data.chunk import Chunk
from longtail.data.encoder import Encoder
from longtail.data.features import Feature, FeatureSpec, Id, Number
from longtail.data.guess import Guess, guess_feature
from longtail.data.settings import suggest
from longtail.data.source import Source
from longtail.data.text import CRITEO_IDS, CRITEO_NUMBERS
from longtail.errors import InvalidValueError

_ROW_INDEXES = ("", "__index_level_0__")  # What pandas calls its index in CSV and in Parquet.


class Inference(NamedTuple):
    """The spec, and by feature the reason for its kind."""

    spec: FeatureSpec
    reasons: dict[str, str]


def infer_features(
    source: Source,
    labels: Sequence[str],
    ignore: Sequence[str] = (),
    given: Mapping[str, Feature] | None = None,
    inherited: Mapping[str, Feature] | None = None,
) -> Inference:
    """Make a feature of each column that is neither a label nor ignored.

    What `given` says of a column is kept, then what `inherited` says, and the rest is inferred.
    Only the given columns must exist. A bad cell in the sample is reported now, before training.
    """
    given, inherited = given or {}, inherited or {}
    columns = _feature_columns(source, labels, ignore, given)
    sample = source.sample([*columns, *labels])
    if not sample:
        raise InvalidValueError(f"{source} has no rows; there is nothing to train on")
    guesses = {
        name: _inherit(inherited.get(name), given.get(name)) or _choose(name, given, source, sample)
        for name in columns
    }
    spec = FeatureSpec(features={n: _fit(n, guess.feature, sample) for n, guess in guesses.items()})
    for chunk in sample:
        spec.encode(chunk, labels)
    return Inference(spec, {name: guess.reason for name, guess in guesses.items()})


def _feature_columns(
    source: Source, labels: Sequence[str], ignore: Sequence[str], given: Mapping[str, Feature]
) -> list[str]:
    source.require([*labels, *(name for name in given if name not in ignore)])
    for name in ignore:
        if name not in source.columns:
            hint = suggest(name, source.columns)
            raise InvalidValueError(f"{source} has no column {name!r} to ignore; {hint}")
    left_out = {*labels, *ignore, *(name for name in _ROW_INDEXES if name not in given)}
    if columns := [name for name in source.columns if name not in left_out]:
        return columns
    raise InvalidValueError(f"{source} has only labels and ignored columns; a model needs features")


def _inherit(old: Feature | None, given: Feature | None) -> Guess | None:
    if old is None or (given and given.kind != old.kind):
        return None
    changes = {key: getattr(given, key) for key in given.model_fields_set} if given else {}
    feature = old.model_copy(update=changes)
    return Guess(feature, "inherited" if feature == old else "inherited, and set in the config")


def _choose(name: str, given: Mapping[str, Feature], source: Source, sample: list[Chunk]) -> Guess:
    if name in given:
        return Guess(given[name], "set in the config")
    if source.format == "criteo" and name in CRITEO_NUMBERS + CRITEO_IDS:
        return Guess(Number() if name in CRITEO_NUMBERS else Id(), "the criteo format")
    try:
        return guess_feature(name, [chunk.cells.column(name) for chunk in sample])
    except InvalidValueError as error:
        raise InvalidValueError(f"{source}: {error}") from None


def _fit(name: str, feature: Feature, sample: list[Chunk]) -> Feature:
    if isinstance(feature, Number) and not feature.fitted:
        values = Encoder(lambda position: [core.value(position(name), False, True)])
        return feature.fit(np.concatenate([values(chunk)[2][:, 0] for chunk in sample]))
    return feature
