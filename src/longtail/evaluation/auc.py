"""Exact, weighted AUC, over all rows and within groups. What does not fit waits on disk."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

RUN_LENGTH = 1 << 20

Floats = NDArray[np.float32]

_ROW = np.dtype([("group", "i8"), ("score", "f4"), ("weight", "f4"), ("positive", "?")])
_FANOUT_BITS = 5


class _Spool:
    """Records in order of arrival, of which at most `length` are in memory."""

    def __init__(self, dtype: np.dtype[Any], length: int) -> None:
        self.count = 0
        self._dtype, self._bytes = dtype, length * dtype.itemsize
        self._file = tempfile.SpooledTemporaryFile(self._bytes)  # noqa: SIM115

    def spill(self) -> None:
        """Moves all records to disk, and keeps none in memory from now on."""
        self._file.rollover()

    def add(self, records: NDArray[Any]) -> None:
        self._file.seek(self.count * self._dtype.itemsize)
        self._file.write(records.tobytes())
        self.count += len(records)

    def runs(self) -> Iterator[NDArray[Any]]:
        for start in range(0, self.count * self._dtype.itemsize, self._bytes):
            self._file.seek(start)
            yield np.frombuffer(self._file.read(self._bytes), self._dtype)

    def close(self) -> None:
        self._file.close()


class _Tally(NamedTuple):
    """The weights of some rows' two classes, and of their pairs that are in the right order."""

    positive: float = 0.0
    negative: float = 0.0
    right: float = 0.0


class Auc:
    """Accumulates AUC: the share of (positive, negative) pairs in order, a tie counting half."""

    def __init__(self, run_length: int = RUN_LENGTH) -> None:
        self._rows, self._length = _Spool(_ROW, run_length), run_length

    def add(self, scores: Floats, positive: NDArray[np.bool_], weights: Floats) -> None:
        """Count (B,) probabilities."""
        # The bits of floats that are not negative are in the floats' own order.
        self._rows.add(_records(scores.view(np.int32), scores, positive, weights))

    def result(self) -> float | None:
        """Returns the AUC, or None if the rows have one class."""
        tally = _tally(self._rows, self._length)
        pairs = tally.positive * tally.negative
        return tally.right / pairs if pairs else None

    def close(self) -> None:
        self._rows.close()


class GroupAuc:
    """The mean AUC within groups, each by its weight. Groups with one class are left out."""

    def __init__(self, run_length: int = RUN_LENGTH) -> None:
        self._rows, self._length = _Spool(_ROW, run_length), run_length

    def add(
        self,
        scores: Floats,
        positive: NDArray[np.bool_],
        weights: Floats,
        groups: NDArray[np.int64],
    ) -> None:
        """Count (B,) probabilities. A group's rows may come at any time."""
        self._rows.add(_records(groups, scores, positive, weights))

    def result(self) -> tuple[float | None, int]:
        """Returns the mean AUC, and the number of groups in it."""
        total = weight = 0.0
        groups = 0
        for part in _parts(self._rows, self._length):
            if part.count > self._length:
                positive, negative, right = np.array(_tally_one_group(part, self._length))[:, None]
            else:
                positive, negative, right = _tally_groups(next(part.runs()))
            both = positive * negative > 0
            sizes = (positive + negative)[both]
            total += float(sizes @ (right[both] / (positive * negative)[both]))
            weight, groups = weight + float(sizes.sum()), groups + len(sizes)
        return total / weight if groups else None, groups

    def close(self) -> None:
        self._rows.close()


def group_aucs(
    scores: NDArray[Any], positive: NDArray[np.bool_], weights: NDArray[Any], groups: NDArray[Any]
) -> NDArray[np.float64]:
    """Gives the AUC of each group, in the order of their numbers. With one class it is NaN."""
    ones, zeros, right = _tally_groups(_records(groups, scores, positive, weights))
    return right / np.where(ones * zeros > 0, ones * zeros, np.nan)


def _records(*columns: NDArray[Any]) -> NDArray[Any]:
    records = np.empty(len(columns[0]), _ROW)
    records["group"], records["score"], records["positive"], records["weight"] = columns
    return records


def _parts(rows: _Spool, length: int) -> Iterator[_Spool]:
    """Divides the rows into ascending ranges of "group". Each fits in a run or is one group."""
    if not rows.count:
        return
    if rows.count <= length:
        yield rows
        return
    ranges = [(int(run["group"].min()), int(run["group"].max())) for run in rows.runs()]
    low, high = min(first for first, _ in ranges), max(last for _, last in ranges)
    if low == high:
        yield rows
        return
    shift = np.uint64(max((high - low).bit_length() - _FANOUT_BITS, 0))
    with contextlib.ExitStack() as stack:
        parts = [_Spool(_ROW, length) for _ in range(1 << _FANOUT_BITS)]
        for part in parts:
            stack.callback(part.close)
            part.spill()
        for run in rows.runs():
            places = ((run["group"] - low).view(np.uint64) >> shift).astype(np.uint8)
            ends = np.cumsum(np.bincount(places, minlength=len(parts)))
            pieces = np.split(run[np.argsort(places, kind="stable")], ends[:-1])
            for part, piece in zip(parts, pieces, strict=True):
                part.add(piece)
        for part in parts:
            yield from _parts(part, length)
            part.close()


def _tally(rows: _Spool, length: int) -> _Tally:
    """Tallies rows whose "group" is their score's rank, so that parts come lowest score first."""
    total = _Tally()
    for part in _parts(rows, length):
        if part.count > length:  # All of these tie.
            positive, negative = map(float, sum(map(_class_weights, part.runs()), np.zeros(2)))
            right = positive * negative / 2
        else:
            run = next(part.runs())
            run = run[np.argsort(run["group"])]
            positive, negative, right = (float(x[0]) for x in _tally_sorted(run, np.zeros(1, int)))
        right += total.right + positive * total.negative
        total = _Tally(total.positive + positive, total.negative + negative, right)
    return total


def _tally_one_group(rows: _Spool, length: int) -> _Tally:
    with contextlib.closing(_Spool(_ROW, length)) as ranked:
        for run in rows.runs():
            scores = run["score"].copy()
            ranked.add(_records(scores.view(np.int32), scores, run["positive"], run["weight"]))
        return _tally(ranked, length)


def _class_weights(run: NDArray[Any]) -> NDArray[Any]:
    return np.bincount(~run["positive"], run["weight"], minlength=2)


def _tally_groups(run: NDArray[Any]) -> tuple[NDArray[np.float64], ...]:
    run = run[np.lexsort((run["score"], run["group"]))]
    later = np.flatnonzero(run["group"][1:] != run["group"][:-1]) + 1
    return _tally_sorted(run, np.concatenate([[0], later]))


def _tally_sorted(run: NDArray[Any], firsts: NDArray[Any]) -> tuple[NDArray[np.float64], ...]:
    """Tallies each group, as a `_Tally` of arrays. Groups begin at `firsts`, sorted by score."""
    fresh = np.concatenate([[True], run["score"][1:] != run["score"][:-1]])
    fresh[firsts] = True
    ties, weight = np.flatnonzero(fresh), run["weight"].astype(np.float64)
    positive = np.add.reduceat(weight * run["positive"], ties)
    negative = np.add.reduceat(weight * ~run["positive"], ties)
    firsts = np.searchsorted(ties, firsts)
    below = np.cumsum(negative) - negative
    below -= np.repeat(below[firsts], np.diff(firsts, append=len(ties)))
    right = positive * (below + negative / 2)
    return tuple(np.add.reduceat(each, firsts) for each in (positive, negative, right))
