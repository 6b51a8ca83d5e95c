"""Makes each feature's summary from a sample of the training data."""

import numpy as np
import pyarrow as pa

from longtail.data.batch import Batch, Doubles, Floats, Ints
from longtail.data.cells import taken
from longtail.data.chunk import Chunk
from longtail.data.features import Cross, FeatureSpec, Id, IdList, Targets
from longtail.data.features.measures import Measure, Measures
from longtail.data.features.summaries import BINS, Histogram, Histograms, Summaries, Summary
from longtail.data.inference.fitting import quantile_edges, trimmed_range
from longtail.data.inference.sample import Sample

_ROWS, _QUANTILES = 20_000, 16
_FEWEST_VALUES = 50  # The quantiles of fewer would tell too much of each.
_MOMENTS, _MOMENT_ROWS, _UNSTEADY = 24, 128, 0.1
_COMMON, _COMMON_IN_PART = 5, 2  # Times that an id occurs in all the rows, or in a part of them.
_EARLY, _LATE = 0.8, 0.9


def summarize(spec: FeatureSpec, targets: Targets, sample: Sample, rows: Batch) -> Summaries:
    """By feature. `rows` are the sample's good ones, encoded."""
    measures, good = Measures(spec, list(spec.features)), _good(spec, targets, sample, rows)
    some = np.random.default_rng(0).permutation(good)[:_ROWS]
    values = _measured(measures, sample, some)
    histograms = Histograms(list(map(_histogram, measures.each, values)))
    unsteady = np.zeros(len(values), np.bool_)
    if len(moments := _moments(rows.times)):
        parts = np.split(_measured(measures, sample, good[moments]), _MOMENTS, axis=1)
        drifts = [histograms.drift(histograms.count(part), _MOMENT_ROWS) for part in parts]
        unsteady = np.quantile(drifts, 0.8, axis=0) > _UNSTEADY
    found: dict[str, list[Histogram]] = {name: [] for name in spec.features}
    for measure, one, own, moves in zip(
        measures.each, histograms.each, values, unsteady, strict=True
    ):
        found[measure.feature].append(_loosened(measure, one, own) if moves else one)
    return {
        name: Summary(histograms=tuple(each), **_id_shares(spec, name, rows, sample.is_whole))
        for name, each in found.items()
    }


def _good(spec: FeatureSpec, targets: Targets, sample: Sample, rows: Batch) -> Ints:
    """The places in the sample of its encoded rows."""
    if len(rows) == sample.rows:
        return np.arange(len(rows))
    parts, start = [], 0
    for chunk in sample.chunks:
        kept = spec.encode_good(chunk, targets).kept
        parts.append(start + (np.arange(len(chunk)) if kept is None else kept))
        start += len(chunk)
    return np.concatenate(parts)


def _measured(measures: Measures, sample: Sample, places: Ints) -> Floats:
    values, start = np.empty((len(measures.each), len(places)), np.float32), 0
    for chunk in sample.chunks:
        if (own := (places >= start) & (places < start + len(chunk))).any():
            cells = taken(chunk.cells.select(measures.columns), places[own] - start)
            values[:, own] = measures(Chunk(cells, decimal=chunk.decimal))
        start += len(chunk)
    return values


def _histogram(measure: Measure, values: Floats) -> Histogram:
    if measure.kind == "id":
        return Histogram.of(values, np.arange(1, BINS, dtype=np.float32))
    finite = values[np.abs(values) < np.finfo(np.float32).max]
    if measure.kind == "present" or len(finite) < _FEWEST_VALUES:
        return Histogram.of(values, finite[:0])
    low, high = trimmed_range(finite)
    ends = np.array([low, np.nextafter(high, np.float32(np.inf))])
    return Histogram.of(
        values, np.union1d(ends, quantile_edges(finite.clip(low, high), _QUANTILES))
    )


def _moments(times: Doubles | None) -> Ints:
    """`_MOMENTS` stretches of rows, end to end. Each is as short in time as it can be."""
    timed = np.flatnonzero(~np.isnan(times)) if times is not None else ()
    if times is None or len(timed) < 4 * _MOMENT_ROWS:
        return np.empty(0, np.int64)
    random = np.random.default_rng(0)
    timed = random.permutation(timed)  # Rows of one time may be sorted by anything.
    starts = random.integers(len(timed) - _MOMENT_ROWS, size=(_MOMENTS, 1))
    ordered = timed[np.argsort(times[timed], kind="stable")]
    return np.ravel(ordered[starts + np.arange(_MOMENT_ROWS)])


def _loosened(measure: Measure, histogram: Histogram, values: Floats) -> Histogram:
    """For a measure that moves with the time, as an hour does: only a quantity's range counts."""
    if measure.kind == "present":
        return histogram
    if measure.kind == "id" or not histogram.edges:
        return Histogram()
    ends = np.array([histogram.edges[0], histogram.edges[-1]], np.float32)
    return Histogram.of(values, ends).model_copy(update={"absent": None})


def _id_shares(spec: FeatureSpec, name: str, rows: Batch, whole: bool) -> dict[str, float]:
    """An id lasts if it is in the late rows and was common in the early ones.

    That of a session does not. Rows with no time may be in any order, so there `common` counts too.
    """
    if not isinstance(feature := spec.features[name], Id | IdList | Cross):
        return {}
    keys, offsets, _ = rows.bag(spec.keyed.index(name))
    ids = pa.array(keys).dictionary_encode().indices.to_numpy()
    common = _share(np.bincount(ids)[ids] >= _COMMON)
    order, timed = _order(rows)
    places = np.repeat(order, np.diff(offsets))
    early = np.bincount(ids, places < _EARLY)
    lasting = _share(early[ids[places >= _LATE]] >= (_COMMON if whole else _COMMON_IN_PART))
    return {
        "common": 0 if isinstance(feature, Cross) else common,
        "lasting": lasting if timed else max(lasting, common),
    }


def _order(rows: Batch) -> tuple[Doubles, bool]:
    """Each row's place from 0 to 1, and whether that is by time. Ties share the latest."""
    if rows.times is not None:
        order = np.searchsorted(np.sort(rows.times), rows.times, "right") / len(rows)
        if order.min() < _EARLY:
            return order, True
    return np.arange(1, len(rows) + 1) / len(rows), False


def _share(flags: np.ndarray) -> float:
    return round(float(flags.sum() / max(len(flags), 1)), 2)
