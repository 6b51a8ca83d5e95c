"""A model's recent rows, as counts that fade, and their drift from training."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from longtail.data.features import Cross, IdList
from longtail.data.histograms import BINS, Histogram, Histograms, moved, shortfall
from longtail.data.measures import Measure, Measures, is_constant
from longtail.serving.feeding import Columns, digit_features
from longtail.serving.routes import Route, Routes

_HALF_LIFE, _FORGOTTEN = 10.0, 600.0  # Seconds.

_FEWEST_ROWS = 50  # Thin traffic fades only as fast as it is replaced.
_MOST_ROWS = 512  # Of one request.
_CACHED = 64
# For each measure: its counts, the sum of the squares of the weights that went into them, and
# for a feature's first, its ids that were looked up and those of them with no row.
_COUNTS, _SQUARES, _IDS = slice(BINS + 1), BINS + 1, slice(BINS + 2, BINS + 4)
_UNKNOWN = Histogram()


class Figures(NamedTuple):
    """Of one feature. `drift` is None if there is no summary to compare with."""

    feature: str
    missing: float
    drift: float | None


class Window:
    """Its memory depends on the features alone. One thread at a time may use it.

    Args:
        before: that of the model which this one replaces, whose counts it takes over.
    """

    def __init__(self, routes: Routes, before: "Window | None" = None) -> None:
        self.routes, layout = routes, routes.layout
        digits = digit_features(layout)
        self._features = [name for name in layout.spec.features if name not in digits]
        self._measures = Measures(layout.spec, self._features).each
        self._places = {measure: place for place, measure in enumerate(self._measures)}
        self._trained = Histograms(list(map(self._histogram, self._measures)))
        self._varied = np.array([2 * max(h.counts) < sum(h.counts) for h in self._trained.each])
        kinds = (layout.spec.features[measure.feature] for measure in self._measures)
        self._compound = np.array([isinstance(kind, IdList | Cross) for kind in kinds])
        self._reader = lru_cache(_CACHED)(self._make_reader)
        self._random = np.random.default_rng(0)
        self._recent = np.zeros((len(self._measures), _IDS.stop))
        self._fresh = np.zeros_like(self._recent)
        self._times = np.full(len(self._measures), -np.inf)
        self._counted = [self._places[Measure(name, 0, "present")] for name in routes.counted]
        self._counters = np.zeros_like(routes.counters)
        if before:
            self._take_over(before)

    def add(self, route: Route, columns: Columns) -> None:
        """Takes a request's rows, which count from the next `advance`.

        A request is about one user if it has shared columns, or repeats a value that varied in
        training. What all its rows have in common is then the evidence of one row, and so are
        lists and crosses, which may be that user's too.
        """
        measures, places = self._reader(route.features)
        values = measures(columns, self.routes.layout.reading.mark)
        if (rows := values.shape[1]) > _MOST_ROWS:
            values = values[:, self._random.choice(rows, _MOST_ROWS, replace=False)]
        weight, same = rows / values.shape[1], is_constant(values)
        unlikely = same & self._varied[places] & ~np.isnan(values[:, 0])
        same |= self._compound[places]
        same &= route.sizes(columns)[1] is not None or unlikely.any()
        self._fresh[places, _COUNTS] += weight * self._trained.count(values, places)
        self._fresh[places, _SQUARES] += rows * np.where(same, rows, weight)

    def advance(self, now: float) -> None:
        """Fades the counts of each measure that has new rows, and adds those."""
        counters = self.routes.counters.copy()
        self._fresh[self._counted, _IDS] += counters - self._counters
        self._counters = counters
        new = self._fresh[:, _COUNTS].sum(axis=1)
        changed = np.flatnonzero(new)
        recent, age = self._recent[changed], now - self._times[changed]
        held = np.maximum(recent[:, _COUNTS].sum(axis=1), 1)
        kept = np.clip((_FEWEST_ROWS - new[changed]) / held, 0.5 ** (age / _HALF_LIFE), 1)
        kept[age > _FORGOTTEN] = 0
        recent *= kept[:, None]
        recent[:, _SQUARES] *= kept
        self._recent[changed] = recent + self._fresh[changed]
        self._fresh[changed], self._times[changed] = 0, now

    def figures(self, now: float) -> Iterator[Figures]:
        """Of the features that have had rows lately."""
        counts, (ids, unknown) = self._recent[:, _COUNTS], self._recent[:, _IDS].T
        rows, summaries = counts.sum(axis=1), self.routes.layout.summaries
        evidence = rows**2 / np.maximum(
            self._recent[:, _SQUARES], 1
        )  # Kish's effective sample size.
        drifts = self._trained.drift(counts, evidence)
        for name in self._features:
            first = self._places[Measure(name, 0, "present")]
            if now - self._times[first] > _FORGOTTEN:
                continue
            missing, drift = counts[first, BINS] / rows[first], None
            if summary := summaries.get(name):
                known = 1 - unknown[first] / max(ids[first], 1)
                lost = shortfall(np.array(summary.lasting), known, evidence[first] * (1 - missing))
                drift = float(max(lost, *drifts[first : first + len(summary.histograms)]))
            yield Figures(name, float(missing), drift)

    def _histogram(self, measure: Measure) -> Histogram:
        summary = self.routes.layout.summaries.get(measure.feature)
        found = summary.histograms[measure.number :] if summary else ()
        return found[0] if found else _UNKNOWN

    def _make_reader(self, features: tuple[str, ...]) -> tuple[Measures, list[int]]:
        measures = Measures(self.routes.layout.spec, [n for n in self._features if n in features])
        return measures, [self._places[measure] for measure in measures.each]

    def _take_over(self, before: "Window") -> None:
        for measure, place in self._places.items():
            if (old := before._places.get(measure)) is not None:
                self._recent[place], self._times[place] = before._recent[old], before._times[old]
                counts = self._recent[place, _COUNTS]
                counts[:] = moved(counts, before._trained.each[old], self._trained.each[place])
