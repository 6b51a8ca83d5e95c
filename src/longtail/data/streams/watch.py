"""Checks a stream's later rows against its baseline, and names each contradiction once."""

import time
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from longtail.data.chunk import Chunk, shown
from longtail.data.features import FeatureSpec, Id, IdList, Number
from longtail.data.formats.reader import enclosing, folded
from longtail.data.inference.profile import Profile
from longtail.data.streams.baseline import FORMS, Baseline, Column, ColumnStats, features_by_column
from longtail.errors import LongtailWarning
from longtail.wording import listed

MOST_NEW_COLUMNS = 100

_WINDOW_ROWS = 200
_BASELINE_ROWS = 1000
_TIME_SHARE, _MOST_CREDIT = 0.01, 0.5
_GAPS = 10  # A column has stopped once it has been empty for this many of its longest gaps.
_FEWEST_CELLS, _FEWEST_IDS, _TELLING_SHARE = 10, 5, 0.25
_WAY_OUT = "features stay as they were guessed, so to change them start a new run"


class ColumnMonitor:
    """Warns of columns that change. It checks all names, and cells for 1% of the time.

    Args:
        baseline: if None, the first rows that it sees make one.
        left_out: the columns, or objects, that are not features on purpose.
        names_new: False if no other column is wanted, so that a new one is no news.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        baseline: Baseline | None,
        left_out: Collection[str] = (),
        *,
        names_new: bool = True,
    ) -> None:
        self.baseline, self._spec, self._columns = baseline, spec, spec.columns
        self._left_out = set(map(folded, left_out))
        self._unread_objects = tuple(f"{name}." for name in left_out)
        self._kinds, self._names_new = features_by_column(spec), names_new
        self._new: list[str] = []
        self._told: set[tuple[str, str]] = set()  # Columns, each with what was said of it.
        self._offered: Sequence[str] = ()
        self._window: list[Chunk] = []
        self._rows = 0  # In the window.
        self._empty_rows: Counter[str] = Counter()
        self._gaps: Counter[str] = Counter()
        self._credit, self._time = _MOST_CREDIT, time.monotonic()

    def see(self, chunk: Chunk) -> None:
        """Check the next rows."""
        self._window.append(chunk)
        self._rows += len(chunk)
        if self.baseline is None:
            if self._rows >= _BASELINE_ROWS:
                offered = dict.fromkeys(name for each in self._window for name in each.offered)
                self.baseline = Baseline.of(self._spec, self._window, offered)
                self._window, self._rows = [], 0
            return
        if self._names_new and chunk.offered != self._offered:
            self._name_new_columns(chunk, self.baseline)
        if self._rows >= _WINDOW_ROWS:
            self._check_window(self.baseline)
            self._window, self._rows = [], 0

    def catch_up(self) -> None:
        """Check the rows that are too few for a window, since no more may come."""
        if self.baseline and self._rows >= 2 * _FEWEST_CELLS:
            self._check_window(self.baseline)
            self._window, self._rows = [], 0

    def state_dict(self) -> dict[str, Any]:
        baseline = self.baseline and self.baseline.model_dump()
        return {"baseline": baseline, "new": self._new, "told": sorted(self._told)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.baseline = state["baseline"] and Baseline(**state["baseline"])
        self._new, self._told = state["new"], set(map(tuple, state["told"]))

    def _name_new_columns(self, chunk: Chunk, baseline: Baseline) -> None:
        self._offered = chunk.offered
        if len(self._new) >= MOST_NEW_COLUMNS:
            return
        known = {*baseline.offered, *self._new, *chunk.cells.schema.names}
        unread = self._unread_objects
        if not (new := [n for n in chunk.offered if n not in known and not n.startswith(unread)]):
            return
        # A null in place of an object is no column of its own.
        parents = {folded(n[:at]) for n in known for at, each in enumerate(n) if each == "."}
        spellings = parents | set(map(folded, known))
        new = [n for n in new if folded(n) not in spellings and not enclosing(n, self._left_out)]
        if not new:
            return
        self._new += new[:MOST_NEW_COLUMNS]
        offered, usual = set(map(folded, chunk.offered)), baseline.usual
        gone = [n for n in usual if usual[n].gap == 0 and folded(n) not in offered]
        renamed = f", perhaps in place of {listed(gone, 5)}" if gone else ""
        last = "; further ones are not named" * (len(self._new) >= MOST_NEW_COLUMNS)
        subject = "a new column has" if len(new) == 1 else "new columns have"
        message = f"{subject} come{renamed}, which the model does not read: {listed(new, 5)}{last}"
        _warn(chunk, message)

    def _check_window(self, baseline: Baseline) -> None:
        start = time.monotonic()
        self._credit = min(self._credit + _TIME_SHARE * (start - self._time), _MOST_CREDIT)
        for name, usual in baseline.usual.items() if self._credit > 0 else ():
            column = Column.of(name, self._window)
            for topic, news in self._changes(name, usual, column) if column else ():
                if (name, topic) not in self._told:
                    self._told.add((name, topic))
                    _warn(self._window[0], f"column {name!r} {news}")
        self._time = time.monotonic()
        self._credit -= self._time - start

    def _changes(self, name: str, usual: ColumnStats, column: Column) -> Iterator[tuple[str, str]]:
        feature = self._kinds.get(name)
        if len(filled := column.filled()):
            self._gaps[name] = max(self._gaps[name], self._empty_rows[name] + int(filled[0]))
        empty = self._rows - 1 - filled[-1] if len(filled) else self._empty_rows[name] + self._rows
        self._empty_rows[name] = int(empty)
        if usual.gap is not None and empty >= max(
            _WINDOW_ROWS, _GAPS * usual.gap, _GAPS * self._gaps[name]
        ):
            yield "gone", "has stopped having values, so it may have been renamed or dropped"
        if len(filled) < _FEWEST_CELLS or (name, "cells") in self._told:
            return
        if isinstance(feature, Number):
            news = _far_numbers(usual, column.profile())
        elif isinstance(feature, Id) or (feature and not column.typed_lists):
            news = _new_form(usual, column.profile(), feature)
        else:
            news = None
        if news:
            yield "cells", news


def _far_numbers(usual: ColumnStats, cells: Profile) -> str | None:
    low, high = usual.far or (0, 0)
    # The same number may have been through float32.
    far = (cells.numbers < low - abs(low) / 1e6) | (cells.numbers > high + abs(high) / 1e6)
    far = far if usual.far else ~np.isnan(cells.numbers)
    if cells.counts[far].sum() < _FEWEST_CELLS:
        return None
    now = f"now has numbers like {cells.example(far)}"
    if usual.span is None:
        return f"was empty when its scale was fitted, and {now}"
    if low == high:
        return f"was always {low:g} when its scale was fitted, and {now}"
    if cells.share(far) >= _TELLING_SHARE:
        return "was fitted to numbers from {:g} to {:g}, and ".format(*usual.span) + now
    return None


def _new_form(usual: ColumnStats, cells: Profile, feature: Id | IdList) -> str | None:
    for form in usual.new_forms:
        found = cells.matches(FORMS[form])
        if found.sum() >= _FEWEST_IDS and found.mean() >= _TELLING_SHARE:
            now = f"now has {form}, like {cells.example(found)}"
            if isinstance(feature, IdList):
                return f"is split at {shown(feature.separator)}, but {now}"
            was = "empty, so it is read as ids," if usual.gap is None else "ids of another form,"
            return f"was {was} and {now}"
    return None


def _warn(chunk: Chunk, message: str) -> None:
    warnings.warn(f"from about {chunk.locate(0)}: {message}; {_WAY_OUT}", LongtailWarning, 2)
