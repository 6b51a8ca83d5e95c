"""Fill in the settings of a feature that were left unsaid, from a sample."""

import math
import re
from typing import Any, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.batch import Batch, Doubles
from longtail.data.cells import as_text
from longtail.data.chunk import Chunk
from longtail.data.features import FeatureSpec, Id, IdList, Number, Timestamp, Vector, column_of
from longtail.data.inference.evidence import values_differ
from longtail.data.inference.guess import guess_feature, is_named_like_a_quantity
from longtail.data.inference.profile import Profile
from longtail.data.inference.sample import Sample
from longtail.data.kinds import BOOLEANS, Feature
from longtail.table.keys import keys

F = TypeVar("F", bound=Id | IdList | Number | Timestamp | Vector)

_USUAL_LENGTH = 50
_FEWEST_TO_TRIM, _TRIMMED = 20, 0.001
_MOST_SENTINELS, _SENTINEL = 0.05, 1e4
_FEWEST_TO_BE_USUAL, _RARE, _FEW_ROWS, _RARE_BUCKETS = 100, 0.03, 1000, 16
_SCALE_KEYS = {"normalize", "bucketize", "boundaries", "limits", "mean", "std", "usual"}
_ROOM_TO_DRIFT = 100  # In a stream, the limits are this many times their range further out.
_SEPARATORS = ("|", ",", ";")
_BOOLEANS = keys(list(BOOLEANS))
_FILLER = re.compile(r"-?[01](\.0)?|[<\[_]*(pad(ding)?|none|null|nan|na)[>\]_]*", re.IGNORECASE)
_MOST_LISTS, _LONG_RUN = 5000, 5


def fitted(name: str, feature: Feature, sample: Sample, labels: Doubles, *, ends: bool) -> Feature:
    """With what was left unsaid. Unless the data `ends`, later rows may go beyond the sample's."""
    if not isinstance(feature, Id | IdList | Number | Timestamp | Vector):
        return feature
    column = column_of(name, feature)
    if isinstance(feature, Number):
        if feature.fitted:
            return feature
        values = sample.numbers(column, feature.separator)
        evidence = None if is_named_like_a_quantity(column) else labels
        usual = usual_value(values)
        if usual is not None and not feature.model_fields_set & _SCALE_KEYS:
            return _fit_rare(feature, values, usual)
        return fit_number(feature, values, evidence, ends=ends)
    if isinstance(feature, Timestamp):
        return _fit_timestamp(feature, column, sample) if ends else feature
    if isinstance(feature, Id):
        return _fit_id(feature, column, sample)
    if "separator" not in feature.model_fields_set:
        # Under a list's name, a comma is never taken for part of a number.
        guess = guess_feature("list", sample.cells(column)).feature
        feature = _unless_set(feature, separator=getattr(guess, "separator", None) or "|")
    if isinstance(feature, Vector):
        return _fit_vector(feature, column, sample, ends=ends)
    return _fit_list(feature, column, sample)


def fit_number(
    feature: Number, sample: Doubles, labels: Doubles | None = None, *, ends: bool = True
) -> Number:
    """Fit scale and boundaries to a sample that has NaN for missing. No result depends on units."""
    present = ~np.isnan(sample)
    exact = values = sample[present].astype(np.float64)
    feature = _unless_set(feature, float64=_float32_merges(values))
    precision = np.float64 if feature.float64 else np.float32
    values = values.astype(precision)
    if feature.normalize and feature.mean is None and feature.std is None:
        low, high = map(float, trimmed_range(values))
        sizes = np.abs(values[values != 0])
        room = 0 if ends else _ROOM_TO_DRIFT * (high - low or max(abs(high), 1))
        unit = float(str(np.quantile(sizes, 0.25, method="lower"))) if len(sizes) else 1.0
        feature = _unless_set(feature, limits=(low - room, high + room), unit=unit)
    if feature.normalize:
        within = (values if len(values) else np.zeros(1)).astype(np.float64)
        within = within.clip(*feature.limits or (-math.inf, math.inf))
        within = within.clip(*trimmed_range(within)) / feature.unit
        logs = np.copysign(np.log1p(np.abs(within)), within)
        mean, std = (logs.mean(), logs.std()) if np.ptp(logs) else (logs[0], 1)
        feature = _unless_set(feature, mean=float(mean), std=float(std))
    if feature.bucketize and feature.boundaries is None:
        edges = quantile_edges(values, feature.buckets)
        feature = _unless_set(feature, boundaries=tuple(float(str(edge)) for edge in edges))
        if labels is not None and (exact == np.floor(exact)).all():
            buckets = np.searchsorted(edges, values, side="right")
            feature = _unless_set(feature, codes=values_differ(exact, buckets, labels[present]))
    return feature


def usual_value(values: np.ndarray) -> Any:
    """The one that nearly every row has, if the others are too few to learn much from; or None."""
    distinct, counts = np.unique(values, return_counts=True)
    others = len(values) - counts.max(initial=0)
    rare = len(values) >= _FEWEST_TO_BE_USUAL and others <= min(_RARE * len(values), _FEW_ROWS)
    return distinct[counts.argmax()].item() if rare else None


def _fit_rare(feature: Number, values: Doubles, usual: float) -> Number:
    """Only an unusual value gives the model anything, and only a row that starts near zero.

    Weights that training hardly exercises stay as random as they began.
    """
    level = 0.0 if math.isnan(usual) else usual
    feature = _unless_set(feature, limits=(level, level), buckets=_RARE_BUCKETS)
    if len(np.unique(values[~np.isnan(values)])) < 2:  # A stream's may vary later.
        steps = max(abs(level), 1) * 4.0 ** np.arange(-4, 12)
        edges = np.unique(np.append(level - steps, level + steps).astype(np.float32))
        feature = _unless_set(feature, boundaries=tuple(map(float, edges)))
    feature = fit_number(feature, values)
    return _unless_set(feature, usual=_encoded_number(feature, usual))


def _encoded_number(feature: Number, value: float) -> int:
    spec = FeatureSpec(features={"x": feature.model_copy(update={"column": None})})
    return int(spec.encode({"x": [value]}).keys[0])


def trimmed_range(values: np.ndarray) -> tuple[Any, Any]:
    """The lowest and highest along the first axis, but for a thousandth at each end.

    Up to a twentieth are left out if they lie as far beyond the rest as a sentinel does.
    """
    if not len(values):
        return 0.0, 0.0
    ordered = np.sort(values, axis=0)
    if len(values) < _FEWEST_TO_TRIM:
        return ordered[0], ordered[-1]
    cut, most = (math.ceil(share * len(values)) for share in (_TRIMMED, _MOST_SENTINELS))
    bound = _SENTINEL * np.abs(ordered[[most, -1 - most]].astype(np.float64)).max(axis=0)
    bound = np.where(bound, bound, np.inf)
    low, high = (np.maximum((side * ordered > bound).sum(axis=0), cut) for side in (-1, 1))
    ends = np.take_along_axis(ordered, np.array([low, -1 - high]), axis=0)
    return ends[0], ends[1]


def _unless_set(feature: F, **learned: object) -> F:
    said = feature.model_dump(exclude_unset=True, exclude_none=True)
    return cast(F, feature.model_copy(update={k: learned[k] for k in learned if k not in said}))


def _float32_merges(values: Doubles) -> bool:
    """Whether rounding would confuse a hundredth of the rows. A double's last bits are noise."""
    distinct, counts = np.unique(values, return_counts=True)
    merged = np.diff(distinct.astype(np.float32)) == 0
    merged &= np.diff(distinct) > 1e-15 * np.abs(distinct[1:])
    return bool(np.minimum(counts[1:], counts[:-1])[merged].sum() > 0.01 * len(values))


def quantile_edges(values: np.ndarray, buckets: int) -> np.ndarray:
    """Few values get a bucket each. So does a majority, so that it does not use up the others."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= buckets:
        return distinct[1:]
    edges = distinct[:0]
    if counts[top := int(counts.argmax())] * 2 > len(values):
        values, edges = values[values != distinct[top]], distinct[top : top + 2]
    levels = np.linspace(0, 1, max(buckets - len(edges), 1) + 1)[1:-1]
    edges = np.union1d(edges, np.quantile(values, levels, method="lower"))
    return np.asarray(edges[edges > distinct[0]])


def _encoded(feature: Feature, column: str, sample: Sample) -> Batch:
    """The sample's good rows, through this one feature."""
    spec = FeatureSpec(features={column: feature.model_copy(update={"column": None})})
    return Batch.concatenate([spec.encode_good(chunk).batch for chunk in sample.chunks])


def _fit_id(feature: Id, column: str, sample: Sample) -> Id:
    """An id that nearly every row has would become a bias, which a new id would take away."""
    found = _encoded(Id(), column, sample).keys
    feature = _unless_set(feature, fold_booleans=bool(np.isin(found, _BOOLEANS).any()))
    if (
        len(found) < (1 - _RARE) * sample.rows
        or feature.fold_booleans
        or feature.default is not None
    ):
        return feature
    usual = usual_value(found)
    return _unless_set(feature, usual=False if usual is None else usual)


def _fit_timestamp(feature: Timestamp, column: str, sample: Sample) -> Timestamp:
    """Without a part that hardly varies, such as the weekday in one day's log."""
    found = _encoded(feature, column, sample).keys
    by_part = zip(feature.parts, found.reshape(-1, len(feature.parts)).T, strict=True)
    varying = tuple(part for part, values in by_part if _varies(values))
    return _unless_set(feature, parts=varying or feature.parts)


def _varies(values: np.ndarray) -> bool:
    return bool(len(values) and np.ptp(values) and usual_value(values) is None)


def _fit_vector(feature: Vector, column: str, sample: Sample, *, ends: bool) -> Vector:
    if feature.size is None:
        cells = Profile([*map(as_text, sample.cells(column))], sample.decimal)
        sizes = cells.items(feature.separator)[1]
        feature = _unless_set(feature, size=max(int(np.bincount(sizes, sizes > 0, 1).argmax()), 1))
    if "scales" in feature.model_fields_set:
        return feature
    values = _encoded(feature, column, sample).numbers
    values = values[values.any(axis=1)].astype(np.float64)  # A missing vector reads as zeros.
    if not len(values):
        return _unless_set(feature, scales=((0.0, float(not ends)),) * feature.width)
    within = values.clip(*trimmed_range(values))
    # A number that seldom varies counts by its whole range, and if it hardly ever does, not at all.
    varying = (values != np.median(values, axis=0)).sum(axis=0)
    seldom = np.ptp(values, axis=0) * (varying >= _FEWEST_TO_TRIM)
    spreads = np.where(varying > _RARE * len(values), within.std(axis=0), seldom)
    spreads = spreads if ends else np.where(spreads, spreads, spreads.max() or 1)
    pairs = np.c_[within.mean(axis=0), spreads].astype(np.float32)
    return _unless_set(feature, scales=tuple((float(str(a)), float(str(b))) for a, b in pairs))


def _fit_list(feature: IdList, column: str, sample: Sample) -> IdList:
    if not feature.fitted:
        feature = _unless_set(feature, max_length=_USUAL_LENGTH)
    plain = IdList(separator=feature.separator, weight_separator=feature.weight_separator)
    spec, step = FeatureSpec(features={"x": plain}), sample.rows // _MOST_LISTS + 1
    chunks = (Chunk(pa.record_batch({"x": part[::step]})) for part in sample.cells(column))
    bags = Batch.concatenate([spec.encode_good(chunk, texts=["x"]).batch for chunk in chunks])
    assert bags.texts is not None
    items = bags.texts.drop_null().unique()

    def occurs(pattern: str) -> bool:
        return bool(pc.any(pc.match_substring_regex(items, pattern)).as_py())

    # A space is part of many an id that the sample lacks, unless they are all numbers.
    marks = [*_SEPARATORS, *([] if occurs(r"\D") else [" "])]
    taken = (feature.separator, feature.weight_separator)
    patterns = {mark: re.escape(mark) for mark in marks} | {",": r",|^\{"}  # As `{a}` is a list.
    others = [mark for mark in marks if mark not in taken and not occurs(patterns[mark])]
    return _unless_set(
        feature,
        other_separators=tuple(others) if len(bags.keys) else (),
        padding=_filler(bags),
        fold_booleans=bool(np.isin(bags.keys, _BOOLEANS).any()),
    )


def _filler(bags: Batch) -> int | str | bool:
    """The commonest id, if it comes in runs at one end of the lists and next to nowhere else."""
    found, offsets, texts = bags.keys, bags.offsets, bags.texts
    if texts is None or not len(found):
        return False
    distinct, counts = np.unique(found, return_counts=True)
    is_it, lengths = found == (key := distinct[counts.argmax()]), np.diff(offsets)
    before = np.append(0, is_it.cumsum())
    starts, stops = offsets[:-1], offsets[1:]
    each = before[stops] - before[starts]
    starts, stops, each = starts[each > 0], stops[each > 0], each[each > 0]
    leading, trailing = before[starts + each] - before[starts], before[stops] - before[stops - each]
    at_an_end = np.maximum(leading, trailing).sum() >= 0.95 * each.sum()
    text = texts[int(is_it.argmax())].as_py()
    text = str(key) if text is None else text.decode(errors="replace")
    even = np.bincount(lengths[lengths > 0]).max() >= 0.95 * np.count_nonzero(lengths)
    in_runs = (each > 1).mean() >= 0.1 and len(distinct) > 2
    if not (
        at_an_end and in_runs and (even or each.mean() >= _LONG_RUN or _FILLER.fullmatch(text))
    ):
        return False
    return int(key) if text.removesuffix(".0") == str(key) else text
