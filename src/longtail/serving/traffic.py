"""Watches what a model is sent and what it answers, apart from the requests themselves."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail.serving.feeding import Columns, Tensors
from longtail.serving.layout import Layout
from longtail.serving.routes import Route, Routes
from longtail.serving.window import Figures, Window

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
        self._window: Window | None = None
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
            now, started = time.monotonic(), time.thread_time()
            credit = min(self._credit + (now - self._time) * share, _MOST_CREDIT)
            if self._requests:
                self._read_requests(routes, now, started + credit)
            self._time = now
            self._credit = max(credit - (time.thread_time() - started), -_MOST_CREDIT)

    def figures(self) -> list[Figures]:
        with self._lock:
            return list(self._window.figures(time.monotonic())) if self._window else []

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

    def _read_requests(self, routes: Routes, now: float, deadline: float) -> None:
        if (window := self._window) is None or window.routes is not routes:
            window = self._window = Window(routes, window)
        for _ in range(len(self._requests)):
            own, route, columns = self._requests.popleft()
            if own is routes and time.thread_time() < deadline:
                window.add(route, columns)
                time.sleep(0)  # A request that waits for the interpreter gets it.
        window.advance(now)
