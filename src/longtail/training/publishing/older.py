"""Older rows of a stream, with the scores that a good model gave them.

A broken stream's model fits the broken rows best, so only rows from before can tell on it. Newer
rows replace them as the stream drifts, but not once its labels have contradicted the model.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from longtail.data.batch import Batch, Doubles, Floats
from longtail.models.schema import Task
from longtail.training.publishing.ranking import (
    TOLERANCE,
    Objection,
    fell,
    moved,
    rankings,
    reordered,
)

_EVIDENCE = 15  # In nats. Under a calibrated model, chance gets so far once in millions of rows.
_SHIFT = np.log(9)  # In log odds, or in a regression label's standard deviations.
_MOST_DEVIATIONS = 4
Score = Callable[[Batch], Floats]

KEPT_ROWS = 2048  # Of each window, with the classes as even as they can be.

# A window has a quarter of the rows so far, within these bounds.
_WINDOW_ROWS = (512, 4096)
_WINDOW_POSITIVES = (50, 400)
_MOST_PARTS = 256
_USUAL, _KEPT = 0.05, 0.6  # Shares of a label's mean, and of the lift.


class Alarm:
    """Detects that the labels have stopped agreeing with the scores, by Page's CUSUM test.

    It sums how much better three other forecasts fit than the scores do, since they last fit worse.
    The forecasts are far lower scores, far higher ones, and the mean.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._regression = np.array([task.regression for task in tasks])
        self._units = np.array([task.std if task.regression else 1.0 for task in tasks])
        self._sums = np.zeros((3, len(tasks)))

    def rings(self, batch: Batch, scores: Floats, means: Doubles) -> bool:
        """Adds a batch, and returns whether the alarm rings. `means` are the labels' usual ones."""
        own = self._linear(scores)
        others = np.stack([own - _SHIFT, own + _SHIFT, 0 * own + self._linear(means)])
        weights = np.ones(len(batch)) if batch.sample_weights is None else batch.sample_weights
        gains = self._losses(own, batch.labels) - self._losses(others, batch.labels)
        self._sums = np.maximum(self._sums + np.einsum("r,frl->fl", weights, gains), 0)
        if ringing := bool(self._sums.max() > _EVIDENCE):
            self._sums[:] = 0
        return ringing

    def _linear(self, scores: Floats | Doubles) -> Doubles:
        chances = scores.astype(np.float64).clip(1e-7, 1 - 1e-7)
        odds = np.log(chances / (1 - chances))
        return np.asarray(np.where(self._regression, scores / self._units, odds))

    def _losses(self, forecasts: Doubles, labels: Floats) -> Doubles:
        errors = (forecasts - labels / self._units).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        binary = np.logaddexp(0, forecasts) - labels * forecasts
        return np.asarray(np.where(self._regression, errors**2 / 2, binary))


class _Reference(NamedTuple):
    """Rows of one window.

    Attributes:
        unseen, scores: a good model's, from before and after it learned them.
        means: the labels', in the whole window.
    """

    rows: Batch
    unseen: Floats
    scores: Floats
    means: Doubles


class _Window:
    """A sample of the latest rows, each with its score from before it was learned."""

    def __init__(self, tasks: Sequence[Task], seed: int) -> None:
        self.rows, self._sums = 0, np.zeros(len(tasks))
        self._binary = np.array([not task.regression for task in tasks])
        self._parts: list[tuple[Batch, Floats, Doubles]] = []
        self._random, self._held = np.random.default_rng(seed), 0

    def add(self, batch: Batch, scores: Floats) -> None:
        self._parts.append((batch, scores, self._random.random(len(batch))))
        self.rows, self._held = self.rows + len(batch), self._held + len(batch)
        self._sums += batch.labels.sum(axis=0, dtype=np.float64)
        if self._held > 4 * KEPT_ROWS or len(self._parts) > _MOST_PARTS:
            self.sample()

    @property
    def means(self) -> Doubles:
        return self._sums / self.rows

    def is_full(self, seen: int) -> bool:
        """Whether it has enough rows, and enough of some label's rarer class."""
        rarer = np.where(self._binary, np.minimum(self._sums, self.rows - self._sums), self.rows)
        end = 0 if self.rows >= seen / 4 else 1
        return bool(self.rows >= _WINDOW_ROWS[end] and rarer.max() >= _WINDOW_POSITIVES[end])

    def sample(self) -> tuple[Batch, Floats]:
        """Thins the window to the rows with the lowest tickets in each class, and returns them."""
        batches, *arrays = zip(*self._parts, strict=True)
        rows, (scores, tickets) = Batch.concatenate(batches), map(np.concatenate, arrays)
        classes = rows.labels[:, self._binary] @ 0.5 ** np.arange(self._binary.sum())
        order = np.lexsort((tickets, classes))
        places = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
        kept = np.sort(order[np.argsort(places, kind="stable")[:KEPT_ROWS]])
        self._parts, self._held = [(rows.take(kept), scores[kept], tickets[kept])], len(kept)
        return self._parts[0][:2]


class OlderRows:
    """Judges a model on two older windows of rows, so that one predates a fault in the other.

    A model forgets rows as it goes on, so as a rule it need only do as well on them as one that had
    not seen them. After an alarm, its scores must not move at all.
    """

    def __init__(self, tasks: Sequence[Task], score: Score) -> None:
        self._tasks, self._score, self._alarm = tasks, score, Alarm(tasks)
        self._references: list[_Reference] = []
        self._window, self._seen = _Window(tasks, 0), 0
        self._alarmed = False
        self._since: list[tuple[Batch, Floats]] = []  # The last two windows with no alarm.

    def __bool__(self) -> bool:
        return bool(self._references)

    def add(self, batch: Batch, scores: Floats) -> None:
        """Take note of rows that the model is about to learn, with its scores of them."""
        if self._window.is_full(self._seen):
            self._close()
        means = self._references[0].means if self else scores.mean(axis=0)
        if self._alarm.rings(batch, scores, means):
            self._alarmed, self._since = bool(self), []
            self._window = _Window(self._tasks, self._seen)
        else:
            self._window.add(batch, scores)
        self._seen += len(batch)

    def objection(self) -> Objection | None:
        """Judges the model as it is now. An objection sets off the alarm too."""
        found = self._objection(strict=self._alarmed)
        if found and not self._alarmed:
            self._alarmed, self._since = True, []
        return found

    def trust(self) -> None:
        """Take the model as it is now for a good one, and end any alarm."""
        self._references = [e._replace(scores=self._score(e.rows)) for e in self._references]
        self._alarmed = False

    def forget(self) -> None:
        """Drops the older rows and any alarm, to start again from the rows that come next."""
        self._references, self._alarmed = [], False

    def _objection(self, *, strict: bool) -> Objection | None:
        tasks = self._tasks
        for each in reversed(self._references):
            now, labels = self._score(each.rows), each.rows.labels
            found = fell(tasks, labels, now, each.scores if strict else each.unseen, "older rows")
            check = reordered if strict and each is self._references[-1] else moved
            if found := found or check(tasks, now, each.scores, "older rows"):
                why = ", since the labels stopped agreeing with the scores" * strict
                return found._replace(reason=found.reason + why)
        return None

    def _close(self) -> None:
        window, self._window = self._window, _Window(self._tasks, self._seen)
        rows, unseen = window.sample()
        if self._alarmed:
            self._since = [*self._since[-1:], (rows, unseen)]
            recovered = self._has_recovered()
            self._alarmed = bool(self._objection(strict=not recovered))
            if self._alarmed and recovered and self._has_only_drifted(window.means):
                self.forget()
        if not self._alarmed and (
            self or any(each.is_telling for each in rankings(unseen, rows.labels))
        ):
            newest = _Reference(rows, unseen, self._score(rows), window.means)
            self._references = [*self._references[-1:], newest]

    def _has_only_drifted(self, means: Doubles) -> bool:
        """Whether the labels are as common as they were, and older rows still much as they were."""
        last = self._references[-1]
        units = np.array([task.std if task.regression else 0 for task in self._tasks])
        usual = np.abs(means - last.means) <= _USUAL * np.where(units, units, last.means)
        now, then = (rankings(s, last.rows.labels) for s in (self._score(last.rows), last.unseen))
        kept = (a.lift > _KEPT * b.lift for a, b in zip(now, then, strict=True) if b.is_telling)
        return bool(usual.all()) and all(kept)

    def _has_recovered(self) -> bool:
        """Whether new rows are foretold as well as the older ones were."""
        before, now = (
            np.array([[(r.lift, r.error()) for r in rankings(w[1], w[0].labels)] for w in windows])
            for windows in (self._references, self._since)
        )
        telling = (before[..., 0] > 4 * before[..., 1]).any(axis=0)
        losses = (before.mean(axis=0) - now.mean(axis=0))[telling, 0]
        return len(self._since) == 2 and bool((losses < TOLERANCE / 2).all())

    def state_dict(self) -> dict[str, Any]:
        references = [
            {
                name: torch.from_numpy(np.array(array))
                for name, array in (vars(each.rows) | each._asdict()).items()
                if isinstance(array, np.ndarray)
            }
            for each in self._references
        ]
        return {"references": references, "seen": self._seen, "alarmed": self._alarmed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen, self._alarmed, self._references = state["seen"], state["alarmed"], []
        for stored in state["references"]:
            arrays = {name: tensor.numpy() for name, tensor in stored.items()}
            own = [arrays.pop(name) for name in _Reference._fields[1:]]
            self._references.append(_Reference(Batch(**arrays), *own))
