"""Judges a model in training before it is published."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from longtail.bundle.directory import Bundle, BundleManifest
from longtail.config.run import ResolvedConfig
from longtail.data.batch import Batch, Floats, Ints
from longtail.data.cells import taken
from longtail.data.census import row_hashes
from longtail.data.chunk import Chunk
from longtail.data.features import Checked
from longtail.errors import CheckpointError
from longtail.evaluation.model import as_scores, logits_of
from longtail.models.recommender import Recommender
from longtail.outages import wait_out
from longtail.table.discovery import ranks_for
from longtail.training.inputs.broadcast import broadcast
from longtail.training.inputs.dataset import Dataset
from longtail.training.publishing import served as replacing
from longtail.training.publishing.older import OlderRows
from longtail.training.publishing.ranking import Objection, fell, moved, rankings, reordered
from longtail.training.publishing.served import Comparison, ServedModel

Probe = Callable[[], Chunk]

_MOST_ROWS, _MOST_PARTS = 16_384, 256
_LEAST_RATE, _CHANCE = 0.05, 0.55
_HOPELESS_LOG_LOSS = 2  # A coin's is 0.69.


class Gate:
    """Judges the versions of one run. All ranks call each method together.

    A model must be no worse than the last good one of its own run. And until labels have shown it
    to be no worse than a version that the run did not publish, it is compared with that too.

    Attributes:
        auc: by label, the latest on rows that the model had not learned, where it beat chance.
        ndcg: likewise a next-item model's NDCG@10, by the item's column.
        follows_itself: whether the served version is this run's, so that nothing must be proved.
    """

    def __init__(self, config: ResolvedConfig, model: Recommender, spill: str) -> None:
        self.auc: dict[str, float] = {}
        self.ndcg: dict[str, float] = {}
        self._config, self._model, self._spill = config, model, spill
        self._ranks, self._tasks = ranks_for(model), model.schema.tasks
        self._served: ServedModel | None = None  # Only the leader has it.
        self.follows_itself = False
        self._met: str | None = None
        self._random = np.random.default_rng(0)

    def meet(self, own: str | None, *, waits: bool) -> None:
        """Load the bundle's newest version, unless its id is `own` or it has been met already."""
        self._ranks.run_on_leader(
            lambda: wait_out(lambda: self._load(own)) if waits else self._load(own)
        )

    def harm(self) -> Objection | None:
        """Objects if the model is clearly worse than its own run's last good one."""
        raise NotImplementedError

    def objection(self, probe: Probe) -> Objection | None:
        """Objects if the model should not go live. The leader's `probe` makes up raw rows."""
        if found := self.harm():
            return found
        rows, unseen = self._latest()
        pairs = zip(self._tasks, rankings(unseen, rows.labels), strict=True) if len(rows) else ()
        self.auc = self.auc | {task.name: each.auc for task, each in pairs if each.is_telling}
        if found := self._divergence(rows, unseen):
            return found
        if not self._ranks.run_on_leader(lambda: self._served is not None):
            return None
        raw = self._ranks.run_on_all(lambda: probe() if self._served else None)
        made_up = broadcast(self._ranks, self._config.spec.encode(raw) if raw else None)
        assert made_up
        now = np.concatenate([self._score(each) for each in (rows, made_up) if len(each)])
        verdict = self._ranks.run_on_leader(
            lambda: raw and self._against_served(rows, unseen, raw, now)
        )
        return Objection(*verdict) if verdict else None

    def passed(self) -> None:
        """Notes that the model has been published."""

    def overruled(self) -> None:
        """Notes that the model was published against an objection, and is now the reference."""
        self.close()

    def close(self) -> None:
        if self._served:
            self._served.close()
        self._served = None

    def _latest(self) -> tuple[Batch, Floats]:
        """Returns the rows to judge on, and the model's scores from before it learned them."""
        raise NotImplementedError

    def _served_scores(self, served: ServedModel) -> Floats:
        """Returns the served model's scores of the rows that `_latest` gave."""
        raise NotImplementedError

    def _score(self, rows: Batch, model: Recommender | None = None) -> Floats:
        return as_scores(self._model, logits_of(model or self._model, rows))

    def _thinned(self, batch: Batch) -> tuple[Batch, Ints]:
        """Thins a batch, and returns the rows that are kept and their positions."""
        # Where every label is rare, fewer of the other rows are kept, and they weigh more.
        rates = np.array([task.rate or 0.5 for task in self._tasks])
        share = min(np.minimum(rates, 1 - rates).max() / _LEAST_RATE, 1)
        chances = np.where(((batch.labels > 0.5) != (rates > 0.5)).any(axis=1), 1, share)
        kept = np.flatnonzero(self._random.random(len(batch)) < chances)
        weights = (1 if batch.sample_weights is None else batch.sample_weights) / chances
        batch = dataclasses.replace(batch, texts=None, sample_weights=weights.astype(np.float32))
        return batch.take(kept) if share < 1 else batch, kept

    def _load(self, own: str | None) -> None:
        assert self._config.publish.bundle
        newest = Bundle(self._config.publish.bundle).newest()
        if newest is None or newest.id in (own, self._met):
            return
        self.close()
        labels = self._config.data.labels
        if self._may_be_good(newest):
            with contextlib.suppress(CheckpointError):  # Then no server can load it either.
                self._served = ServedModel(self._config.publish.bundle, labels, self._spill)
        self._met = newest.id

    def _may_be_good(self, newest: BundleManifest) -> bool:
        """An export without figures may be, but a trainer would have said so."""
        return max(newest.origin.auc.values(), default=newest.origin.by != "train") > _CHANCE

    def _against_served(
        self, rows: Batch, unseen: Floats, raw: Chunk, now: Floats
    ) -> Objection | None:
        served, count = self._served, len(rows)
        assert served
        theirs = np.concatenate([self._served_scores(served), served.scores(raw)])
        tasks, every = Comparison(theirs, now, now, now).comparable(self._tasks)
        if not tasks:  # It predicts something else, or reads nothing of these rows.
            return None
        real = Comparison(theirs[:count], now[:count], unseen, rows.labels).comparable(self._tasks)
        if self.follows_itself:
            return fell(real[0], real[1].labels, real[1].now, real[1].served, "validation rows")
        found = replacing.objection(*real, served.auc)
        if found is None:
            self.close()
        tasks, some = real if len(real[1].labels) >= replacing.FEWEST_ROWS else (tasks, every)
        if reordered(tasks, some.now, some.served, "rows"):
            return found
        self.auc = served.auc | self.auc
        return None

    def _divergence(self, rows: Batch, unseen: Floats) -> Objection | None:
        weights = np.ones(len(rows)) if rows.sample_weights is None else rows.sample_weights
        if len(rows) < replacing.FEWEST_ROWS or not weights.any():
            return None
        for task, scores, labels in zip(self._tasks, unseen.T, rows.labels.T, strict=True):
            if task.regression:
                losses = ((scores - labels) / (labels.std() + task.std)) ** 2
            else:
                losses = -np.log(np.where(labels, scores, 1 - scores) + 1e-30)
            if (loss := float(np.average(losses, weights=weights))) > _HOPELESS_LOG_LOSS:
                reason = f"its loss for {task.name!r} is {loss:.3g}, so training has diverged"
                return Objection(reason, {"label": task.name, "loss": loss})
        return None


class EpochGate(Gate):
    """The gate of a run with epochs, which judges on a sample of the validation rows."""

    def __init__(
        self, config: ResolvedConfig, model: Recommender, spill: str, data: Dataset
    ) -> None:
        super().__init__(config, model, spill)
        self._data, self._rows = data, _sample(self._thinned(b)[0] for b in data.validation())
        self._best: tuple[float, Floats] | None = None  # Its summed lift, and its scores.
        self._unseen: Floats | None = None
        self._theirs: tuple[str, Floats] | None = None

    def before_learning(self, model: Recommender) -> None:
        """Scores the validation sample with the final model, which is about to learn it."""
        self._unseen = self._score(self._rows, model)

    def harm(self) -> Objection | None:
        self._now = self._score(self._rows)
        if self._best is None or self._unseen is not None:  # The final model is the run's best.
            return None
        pair = self._now, self._best[1], "validation rows"
        labels = self._rows.labels
        return fell(self._tasks, labels, *pair) or moved(self._tasks, *pair, labels)

    def passed(self) -> None:
        """Makes the published model the reference if it is the best so far."""
        # Comparing with the latest instead would let small losses add up.
        lift = sum(each.lift for each in rankings(self._now, self._rows.labels))
        if self._best is None or lift > self._best[0]:
            self._best = lift, self._now

    def _latest(self) -> tuple[Batch, Floats]:
        return self._rows, self._now if self._unseen is None else self._unseen

    def _served_scores(self, served: ServedModel) -> Floats:
        """Scores the sampled validation rows with the served model."""
        # Only the encoded rows were kept, so the raw ones are found again by their hashes.
        if self._theirs and self._theirs[0] == served.id:
            return self._theirs[1]
        reading = self._config.spec, self._config.data.targets
        wanted, which = np.unique(row_hashes(self._rows, *reading), return_inverse=True)
        found = np.full((len(wanted), len(self._tasks)), np.nan, np.float32)
        lacking = np.ones(len(wanted), np.bool_)
        for chunk, (batch, kept, _) in self._data.raw_validation(served.columns):
            places = wanted.searchsorted(hashes := row_hashes(batch, *reading)).clip(
                max=len(wanted) - 1
            )
            if len(hits := np.flatnonzero((wanted[places] == hashes) & lacking[places])):
                cells = taken(chunk.cells, hits if kept is None else kept[hits])
                found[places[hits]] = served.scores(Chunk(cells, decimal=chunk.decimal))
                lacking[places[hits]] = False
            if not lacking.any():
                break
        self._theirs = served.id, found[which]
        return self._theirs[1]


class StreamGate(Gate):
    """An online run's gate. It judges on older rows, and on the latest as first scored."""

    def __init__(self, config: ResolvedConfig, model: Recommender, spill: str) -> None:
        super().__init__(config, model, spill)
        self.older = OlderRows(self._tasks, self._score)
        self._parts: list[tuple[Batch, Floats, Floats]] = []  # With its scores, and the served's.
        self._theirs: list[Floats] = []  # Of the next batch.
        self._rows = self._seen = 0
        self._resumed_alone = False  # Whether it had no other model to match when it was saved.

    @property
    def columns(self) -> Sequence[str]:
        """The raw columns that `see_raw` needs."""
        return self._served.columns if self._served else ()

    def see_raw(self, chunk: Chunk, checked: Checked) -> None:
        """Scores the next batch's raw rows with the served model, as the leader reads them."""
        if self._served:
            scores = self._served.scores(chunk)
            self._theirs.append(scores if checked.kept is None else scores[checked.kept])

    def see(self, batch: Batch, logits: Floats) -> None:
        """Records a batch that is about to be learned, with the model's logits for it."""
        scores = as_scores(self._model, logits)
        self.older.add(dataclasses.replace(batch, texts=None), scores)
        theirs = np.concatenate(self._theirs) if self._theirs else np.full_like(scores, np.nan)
        batch, kept = self._thinned(batch)
        self._parts.append((batch, scores[kept], theirs[kept]))
        self._rows, self._seen, self._theirs = self._rows + len(kept), self._seen + len(kept), []
        if self._rows > 2 * _MOST_ROWS or len(self._parts) > _MOST_PARTS:
            self._latest()

    def harm(self) -> Objection | None:
        return self.older.objection()

    def state_dict(self) -> dict[str, Any]:
        return self.older.state_dict() | {"alone": self._served is None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.older.load_state_dict(state)
        self._resumed_alone = state["alone"]

    def passed(self) -> None:
        if self.older or self._resumed_alone:  # Then its own past is enough to go by.
            self.close()

    def overruled(self) -> None:
        super().overruled()
        self.older.forget()

    def close(self) -> None:
        super().close()
        self._parts = [(*part[:2], np.full_like(part[2], np.nan)) for part in self._parts]

    def _latest(self) -> tuple[Batch, Floats]:
        """Returns the latest rows and their scores. Of a young run's rows, only the later half."""
        if not self._parts:
            nothing = np.empty((0, len(self._tasks)), np.float32)
            return Batch(np.empty(0, np.int64), np.zeros(1, np.int64), nothing, nothing), nothing
        last = slice(-min(math.ceil(self._seen / 2), _MOST_ROWS), None)
        batches, *scores = zip(*self._parts, strict=True)
        ours, theirs = (np.concatenate(each)[last] for each in scores)
        self._parts, self._rows = [(Batch.concatenate(batches)[last], ours, theirs)], len(ours)
        return self._parts[0][:2]

    def _served_scores(self, served: ServedModel) -> Floats:
        return self._parts[0][2] if self._parts else self._latest()[1]


def _sample(batches: Iterable[Batch]) -> Batch:
    """Draws an even sample of about `_MOST_ROWS` rows at most."""
    random, parts, share = np.random.default_rng(0), [], 1.0
    for batch in batches:
        parts.append(batch.take(np.flatnonzero(random.random(len(batch)) < share)))
        while sum(map(len, parts)) > _MOST_ROWS:
            rows, share = Batch.concatenate(parts), share * 0.7
            parts = [rows.take(np.flatnonzero(random.random(len(rows)) < 0.7))]
    return Batch.concatenate(parts)
