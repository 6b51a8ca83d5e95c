"""Counts what a model is sent and what it answers, and measures the drift from training."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail.bundle.layout import Layout
from longtail.data.batch import Doubles
from longtail.data.features import Cross, IdList
from longtail.data.features.measures import Measure, Measures, is_constant
from longtail.data.features.summaries import BINS, Histogram, Histograms, moved, shortfall
from longtail.serving.feeding import Columns, Tensors, digit_features
from longtail.serving.routes import Route, Routes

Counts = tuple[list[list[float]], list[float]]
"""A window's counts of each measure, and when it last had rows."""

_HALF_LIFE, _FORGOTTEN = 10.0, 600.0  # Seconds.
_NEVER = -1e18

_FEWEST_ROWS = 50  # Thin traffic fades only as fast as it is replaced.
_MOST_ROWS = 512  # Of one request.
_CACHED = 64
# For each measure: its counts, the sum of the squares of the weights that went into them, and
# for a feature's first, its ids that were looked up and those of them with no row.
_COUNTS, _SQUARES, _IDS = slice(BINS + 1), BINS + 1, slice(BINS + 2, BINS + 4)
_UNKNOWN = Histogram()
_MOST_REQUESTS = 256  # That wait for `digest`.
_OVERDUE = 0.5  # Seconds after a `digest`. Large requests must not pile up behind a slow one.
_MOST_CREDIT = 0.1  # Seconds of work, saved up or owed.

# The bounds are fixed, so that histograms add up across servers and versions.
_RARE = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15)
_PROBABILITIES = (*_RARE, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0)
_LARGE = [step * 10.0**power for power in range(7) for step in (1.5, 2, 3, 4, 5, 7, 10)]
_NEGATIVE = (-1e6, -1e4, -1e3, -100, -50, -20, -10, -5, -3, -2, -1, -0.5, -0.2, -0.1, -0.01, 0)
_BOUNDS = np.array([*_NEGATIVE, *_PROBABILITIES, *_LARGE, 1e8, 1e9, np.inf])
_FLOAT32_BOUNDS = _BOUNDS.astype(np.float32)


class Figures(NamedTuple):
    """Of one feature. `drift` is None if there is no summary to compare with."""

    feature: str
    missing: float
    drift: float | None


class DriftWindow:
    """Its memory depends on the features alone. One thread at a time may use it.

    Args:
        before: that of the model which this one replaces, whose counts it takes over.
    """

    def __init__(self, routes: Routes, before: "DriftWindow | None" = None) -> None:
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
        self._times = np.full(len(self._measures), _NEVER)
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
        if not route.sent:
            return
        measures, places = self._reader(route.sent)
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
        changed = np.flatnonzero(self._fresh[:, _COUNTS].sum(axis=1))
        age = now - self._times[changed]
        self._recent[changed] = _followed(self._recent[changed], age, self._fresh[changed])
        self._fresh[changed], self._times[changed] = 0, now

    def counts(self) -> Counts:
        return self._recent.tolist(), self._times.tolist()

    def figures(self, now: float, others: Iterable[Counts] = ()) -> Iterator[Figures]:
        """Of the features that have had rows lately, here or in other processes."""
        recent, times = self._recent, self._times
        for theirs, then in (map(np.array, one) for one in others):
            if theirs.shape == recent.shape:  # Or else the model has just been replaced.
                older, newer = np.where((then > times)[:, None], (recent, theirs), (theirs, recent))
                recent = _followed(older, abs(then - times), newer)
                times = np.maximum(times, then)
        counts, (ids, unknown) = recent[:, _COUNTS], recent[:, _IDS].T
        rows, summaries = counts.sum(axis=1), self.routes.layout.summaries
        evidence = rows**2 / np.maximum(recent[:, _SQUARES], 1)  # Kish's effective sample size.
        drifts = self._trained.drift(counts, evidence)
        for name in self._features:
            first = self._places[Measure(name, 0, "present")]
            if now - times[first] > _FORGOTTEN:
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

    def _take_over(self, before: "DriftWindow") -> None:
        for measure, place in self._places.items():
            if (old := before._places.get(measure)) is not None:
                self._recent[place], self._times[place] = before._recent[old], before._times[old]
                counts = self._recent[place, _COUNTS]
                counts[:] = moved(counts, before._trained.each[old], self._trained.each[place])


def _followed(older: Doubles, age: Doubles, newer: Doubles) -> Doubles:
    """Adds each measure's counts to those from `age` seconds before, which fade."""
    held, new = np.maximum(older[:, _COUNTS].sum(axis=1), 1), newer[:, _COUNTS].sum(axis=1)
    kept = np.clip((_FEWEST_ROWS - new) / held, 0.5 ** (age / _HALF_LIFE), 1)
    kept[age > _FORGOTTEN] = 0
    faded = older * kept[:, None]
    faded[:, _SQUARES] *= kept
    return np.asarray(faded + newer)


class Distribution(NamedTuple):
    """Of all that an output has given: how many values were at or below each bound."""

    output: str
    buckets: list[tuple[float, int]]
    total: float


class Traffic:
    """One model's, through all its versions. A request only leaves a reference here."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._credit, self._time = _MOST_CREDIT, time.monotonic()
        self._requests: deque[tuple[Routes, Route, Columns]] = deque()
        self._answers: deque[tuple[str, NDArray[np.float32]]] = deque()
        self._window: DriftWindow | None = None
        self._counts: dict[str, NDArray[np.int64]] = {}
        self._totals: dict[str, float] = {}

    def asked(self, routes: Routes, route: Route, columns: Columns) -> None:
        """Offers a request's raw columns, which the route has read without fault."""
        if self._credit <= 0 or len(self._requests) >= _MOST_REQUESTS:
            return
        if not self._requests or time.monotonic() < self._time + _OVERDUE:
            self._requests.append((routes, route, columns))

    def answered(self, outputs: Tensors) -> None:
        for name, values in outputs.items():
            if values.ndim == 1:
                self._answers.append((name, values))

    def digest(self, routes: Routes, share: float) -> None:
        """Counts every answer since the last call, and as many requests as there is time for.

        Args:
            routes: The served version's.
            share: Of all time, how much may go on requests.
        """
        with self._lock:
            self._count_answers()
            if self._window is None or self._window.routes is not routes:
                self._window = DriftWindow(routes, self._window)
            now, started = time.monotonic(), time.thread_time()
            credit = min(self._credit + (now - self._time) * share, _MOST_CREDIT)
            if self._requests:
                self._read_requests(self._window, now, started + credit)
            self._time = now
            self._credit = max(credit - (time.thread_time() - started), -_MOST_CREDIT)

    def counts(self) -> Counts:
        with self._lock:
            return self._window.counts() if self._window else ([], [])

    def figures(self, others: Iterable[Counts] = ()) -> list[Figures]:
        with self._lock:
            return list(self._window.figures(time.monotonic(), others)) if self._window else []

    def distributions(self, layout: Layout) -> Iterator[Distribution]:
        """Of the layout's outputs that are one number. A probability needs only some bounds."""
        binary = {*layout.targets.labels} - {*layout.targets.regression}
        for name in (name for name, output in layout.outputs.items() if not output.size):
            with self._lock:
                below = np.cumsum(self._counts.get(name, np.zeros(len(_BOUNDS), np.int64)))
                total = self._totals.get(name, 0.0)
            buckets = list(zip(_BOUNDS.tolist(), below.tolist(), strict=True))
            if name in binary:
                buckets = [each for each in buckets if each[0] in (*_PROBABILITIES, np.inf)]
            yield Distribution(name, buckets, total)

    def _count_answers(self) -> None:
        parts: dict[str, list[NDArray[np.float32]]] = {}
        for _ in range(len(self._answers)):
            name, values = self._answers.popleft()
            parts.setdefault(name, []).append(values)
        for name, each in parts.items():
            values = np.sort(np.concatenate(each))
            counts = np.diff(np.searchsorted(values, _FLOAT32_BOUNDS, "right"), prepend=0)
            self._counts[name] = self._counts.get(name, 0) + counts
            self._totals[name] = self._totals.get(name, 0.0) + float(values.sum(dtype=np.float64))

    def _read_requests(self, window: DriftWindow, now: float, deadline: float) -> None:
        for _ in range(len(self._requests)):
            own, route, columns = self._requests.popleft()
            if own is window.routes and time.thread_time() < deadline:
                window.add(route, columns)
                time.sleep(0)  # A request that waits for the interpreter gets it.
        window.advance(now)
