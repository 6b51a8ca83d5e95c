"""Narrows a search of millions of rows down to a few candidates, with faiss if it is installed."""

import math
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from longtail.data.batch import Floats, Ints
from longtail.errors import LongtailWarning
from longtail.serving.retrieval.rows import SortedRows

FEWEST_ROWS, SEARCHES, MOST_K = 3_000_000, 100, 256

_RECALL = 0.98
_CANDIDATES_EACH, _FEWEST_CANDIDATES = 16, 512
_ROWS_TO_FIT_EACH = 64  # For each list.
_MOST_PROBED = 0.5  # Of the lists.


class Index:
    """An inverted file over rows that never change. Any number of threads may share it.

    It is built on a thread of its own, once there have been enough searches to repay that. Those
    also tell how many of its lists a search must probe.

    Attributes:
        builder: that thread, once it has started.
    """

    def __init__(self, rows: SortedRows) -> None:
        self._rows, self._lock = rows, threading.Lock()
        self._asked: list[tuple[Floats, int]] = []
        self._lists: Any = None
        self._most_k = 0
        self.builder: threading.Thread | None = None

    def candidates(self, query: Floats, k: int, hidden: Ints) -> Ints | None:
        """Gives places that should have the best `k` but for the hidden ones; None says to scan."""
        if k > self._most_k:
            is_large = len(self._rows.keys) >= FEWEST_ROWS and len(query) > 1
            if is_large and k <= MOST_K and not self.builder:
                self._note(query, k)
            return None
        places = _candidates(self._lists, query, k)
        places = places[~np.isin(places, hidden)]
        return places if 2 * len(places) >= _wanted(k) else None

    def _note(self, query: Floats, k: int) -> None:
        with self._lock:
            self._asked.append((query, k))
            if len(self._asked) == SEARCHES:
                arguments = weakref.ref(self), self._rows, self._asked[:]
                self.builder = threading.Thread(target=_build, args=arguments, name="index")
                self.builder.start()


def _build(
    owner: Callable[[], Index | None], rows: SortedRows, asked: Sequence[tuple[Floats, int]]
) -> None:
    count, dim = len(rows.keys), rows.shape.dim
    try:
        import faiss
    except ImportError:
        message = f"each search scans all {count:,} items; for an index: pip install faiss-cpu"
        return warnings.warn(message, LongtailWarning, stacklevel=1)
    faiss.omp_set_num_threads(1)  # For this thread, which leaves the other cores to requests.
    size, codes = math.isqrt(count) // 3, dim if dim % 2 else dim // 2
    lists: Any = faiss.index_factory(dim, f"IVF{size},PQ{codes}x4fsr", faiss.METRIC_INNER_PRODUCT)
    sample = np.random.default_rng(0).integers(count, size=size * _ROWS_TO_FIT_EACH)
    lists.train(rows.vectors(sample))
    for places in rows.in_blocks():
        if owner() is None or not threading.main_thread().is_alive():
            return None
        lists.add(rows.vectors(places))
    best = [rows.search(query, k, np.empty(0, np.int64)).places for query, k in asked]
    while lists.nprobe <= _MOST_PROBED * size:
        found = (_candidates(lists, *one) for one in asked)
        if np.mean([np.isin(*pair).mean() for pair in zip(best, found, strict=True)]) >= _RECALL:
            lists.nprobe *= 2  # Other searches may be harder.
            if index := owner():
                index._lists, index._most_k = lists, max(k for _, k in asked)
            return None
        lists.nprobe = math.ceil(1.5 * lists.nprobe)
    message = f"no index finds the best of these {count:,} items, so each search scans them all"
    return warnings.warn(message, LongtailWarning, stacklevel=1)


def _wanted(k: int) -> int:
    return max(_CANDIDATES_EACH * k, _FEWEST_CANDIDATES)


def _candidates(lists: Any, query: Floats, k: int) -> Ints:
    places: Ints = lists.search(query[None], _wanted(k))[1][0]
    return places[places >= 0]
