"""The loop over a source that has no end, and the metrics of the rows that it is about to learn."""

import math
import time
from typing import Any

import numpy as np
import torch

from longtail.data.batch import Batch
from longtail.evaluation import ranking
from longtail.evaluation.model import evaluator_for, logits_of, ranker_of
from longtail.models.next_item import NextItemModel
from longtail.models.recommender import Recommender
from longtail.run.folder import RunResult
from longtail.run.results import Evaluation
from longtail.run.state import Best
from longtail.table.discovery import ranks_for
from longtail.training.inputs.broadcast import BroadcastStream
from longtail.training.inputs.feed import FeedData
from longtail.training.loops.base import Loop, TrainingJob, table_rows
from longtail.training.loops.forgetting import Forgetting
from longtail.training.publishing.gate import StreamGate
from longtail.training.publishing.next_item import NextItemStreamGate
from longtail.training.publishing.schedule import PublishSchedule
from longtail.training.step.local import LocalBackend

ROWS = 50_000
_RANKED_ROWS, _ITEMS_PER_STEP = 128, 1 << 15
_FEWEST_STEPS_PER_LINE, _MOST_SECONDS_PER_LINE = 16, 10


class ProgressiveMetrics:
    """Keeps the last `ROWS` rows' scores and targets, and is saved with the checkpoints.

    It shows the gate each batch, and saves the gate's older rows too.

    Attributes:
        fresh: how many rows have come since the last `measure_fresh`.
    """

    _saved_as = "Recent"  # Checkpoints match its state by this name.

    def __init__(self, model: Recommender, gate: Any) -> None:
        self.fresh = 0
        self._model, self._gate = model, gate
        self._idle_gate = None  # Its state, for when the run publishes again.
        self._parts: list[dict[str, Any]] = []

    def add(self, batch: Batch) -> None:
        """Score a batch as a server would."""
        self.fresh += len(batch)
        logits = logits_of(self._model, batch)
        if self._gate:
            self._gate.see(batch, logits)
        columns = {
            "values": logits,
            "labels": batch.labels,
            "weights": batch.sample_weights,
            "groups": batch.groups,
        }
        self._parts.append({name: each for name, each in columns.items() if each is not None})

    def measure_fresh(self) -> Evaluation:
        """Measures the rows that have come since the last call."""
        evaluation, self.fresh = self.measure(self.fresh).model_copy(update={"rows": self.fresh}), 0
        return evaluation

    def measure(self, rows: int = ROWS) -> Evaluation:
        """Measures the last `rows` rows. There are no metrics if they weigh nothing."""
        columns = {name: column[-rows:] for name, column in self._joined().items()}
        with evaluator_for(self._model) as evaluator:
            if columns and np.any(columns.get("weights", 1)):
                evaluator.add_rows(**columns)
            return evaluator.result()

    def state_dict(self) -> dict[str, Any]:
        columns = {name: torch.from_numpy(column) for name, column in self._joined().items()}
        gate = self._gate.state_dict() if self._gate else self._idle_gate
        return {"fresh": self.fresh, "columns": columns, "gate": gate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fresh = state["fresh"]
        self._idle_gate = state.get("gate")
        if self._gate and state.get("gate"):
            self._gate.load_state_dict(state["gate"])
        self._parts = [{name: column.numpy() for name, column in state["columns"].items()}]

    def _joined(self) -> dict[str, Any]:
        parts, kept = [part for part in self._parts if part], max(ROWS, self.fresh)
        names = parts[0] if parts else ()
        joined = {name: np.concatenate([part[name] for part in parts])[-kept:] for name in names}
        self._parts = [joined]
        return joined


class ProgressiveRanks(ProgressiveMetrics):
    """Keeps a next-item model's ranks of a sample of the rows' items. The others' are NaN.

    Each sample takes a pass over the catalogue, so with a large one, most batches have none.
    """

    _model: NextItemModel
    _waited = 0

    def add(self, batch: Batch) -> None:
        self.fresh, self._waited = self.fresh + len(batch), self._waited + 1
        ranks_for(self._model).run_on_leader(lambda: self._rank(batch))

    def measure(self, rows: int = ROWS) -> Evaluation:
        ranks = self._joined().get("ranks", np.empty((0, 2)))[-rows:]
        return ranking.evaluation_of(self._model.item, ranks[~np.isnan(ranks[:, 0])])

    def _rank(self, batch: Batch) -> None:
        model, ranks = self._model, np.full((len(batch), 2), np.nan)
        self._parts.append({"ranks": ranks})
        rows = model.with_items(batch[:: math.ceil(len(batch) / _RANKED_ROWS)])
        assert model.store.catalogue
        if not len(rows) or self._waited * _ITEMS_PER_STEP < len(model.store.catalogue.arrays[0]):
            return
        ranker, nothing = ranker_of(model), np.empty((len(rows), 0), np.float32)
        ranks[: len(rows)] = found = ranking.ranks_of(ranker, model.events_of(rows))
        if self._gate:
            ids = Batch(rows.keys, rows.offsets, nothing, nothing)
            self._gate.see(ranker, ids, found, self._waited * len(batch))
        self._waited = 0


class OnlineLoop(Loop[FeedData, LocalBackend]):
    """Scores each batch, then trains on it. The run never ends.

    Its best model is the latest one that the gate finds unharmed.
    """

    data_type = FeedData

    @classmethod
    def train(cls, job: TrainingJob[FeedData]) -> RunResult:
        config, model, spill = job.data.config, job.backend.model, job.backend.storage.spill
        kind = NextItemStreamGate if config.data.is_events else StreamGate
        gate = kind(config, model, spill) if config.is_gated else None
        with PublishSchedule(config, model, gate, job.data.store) as publishing:
            if gate:  # It compares the rows as they are read.
                gate.meet(None, waits=True)
            with job.claimed():
                loop = cls(job, publishing, gate)
                if job.first:
                    loop.save()  # From here on, the feed's start is fixed.
                return loop.run()

    def __init__(
        self,
        job: TrainingJob[FeedData],
        publishing: PublishSchedule,
        gate: StreamGate | NextItemStreamGate | None,
    ) -> None:
        stream, self._gate = job.data.stream(gate if isinstance(gate, StreamGate) else None), gate
        kind = ProgressiveRanks if job.data.config.data.is_events else ProgressiveMetrics
        self.recent = kind(job.backend.model, gate)
        super().__init__(job, job.backend, publishing, *filter(None, [stream, self.recent]))
        self.stream, self._first_step = BroadcastStream(stream, self.ranks), self.state.step
        self._live = live = job.data.live
        histories = live.store.histories if live else None
        self._forget = Forgetting(self.config, self.backend.model, histories)
        if version := self.state.context:
            self.ranks.run_on_leader(lambda: live.load(self.folder, version) if live else None)
        job.data.store.share(self.ranks)

    def run(self) -> RunResult:
        """Trains until a signal comes. It returns only for `online.stop_when_idle`."""
        patience = self.config.online.stop_when_idle
        if self.config.publish.from_last_good:
            self._go_back()
        self.publishing.begin()
        self.progress.endless()
        self._logged = time.monotonic()
        with self.stop_request:
            self._follow_side_tables(now=True)
            while True:
                self._follow_side_tables()
                self.run_due_hooks()
                trained = self._train_on_next()
                if not trained and patience is not None and self.stream.idle_for(patience):
                    break
                if self.ranks.all_reduce_or(self._line_is_due()):
                    self._log()
            self._follow_side_tables(now=True)
            self.stop()
        return RunResult.of(self.state)

    def save(self) -> None:
        state, rows, gate = self.state, table_rows(self.backend), self._gate
        harmed = gate.harm() if gate else state.objection and state.step == self._first_step
        if self.config.publish.anyway or not harmed:
            state.best = Best(
                version=None, step=state.step, valid=self.recent.measure(), table_rows=rows
            )
        live, folder = self._live, self.folder
        if self.config.data.context:
            state.context = self.ranks.run_on_leader(lambda: live.save(folder) if live else None)
        with folder.writing():
            folder.write_sketches(self.data.sketches())
        super().save()
        if state.context:
            self.ranks.run_on_leader(lambda: live.prune(folder) if live else None)
        self.stream.saved()

    def stop(self) -> None:
        self._log()
        super().stop()

    def _follow_side_tables(self, *, now: bool = False) -> None:
        live, step = self._live, self.state.step
        if not self.config.data.join:
            return
        if self.ranks.run_on_leader(lambda: live and live.follow(now=now)):
            self.data.store.share(self.ranks)
            if step:
                self.publishing.note_change(step)

    def _go_back(self) -> None:
        """Loads the last good model. The rows that were read since then stay read."""
        best, gate = self.state.best, self._gate
        if gate and best and best.version and gate.harm():
            self.progress.say(f"Going on from the last good model, of step {best.step:,}")
            self.checkpoints.go_back(best.version)
            if isinstance(gate, StreamGate):
                gate.older.trust()
            self.save()

    def _train_on_next(self) -> bool:
        batch = self.stream.next_batch()
        full = batch is not None and len(batch) == self.config.train.batch_size
        self.stopwatch.lap("reading" if full else "waiting for data")
        if batch is not None:
            self.recent.add(batch)
            self.stopwatch.lap("scoring")
            if catalogue := self.data.store.catalogue:
                catalogue.add(batch, self.config.spec.keyed.index(str(self.config.data.item)))
            self._step(self.backend, 1, batch)
            self._forget(batch)
            if isinstance(model := self.backend.model, NextItemModel):
                model.forget_evicted(self.state.step)
        return batch is not None

    def _line_is_due(self) -> bool:
        """Whether to log: often while the run is young, and later seldom, to keep the log small."""
        step, seconds = self.state.step, time.monotonic() - self._logged
        every = self.config.train.validate_every or max(step // 20, _FEWEST_STEPS_PER_LINE)
        return step - self.state.validated_step >= every or seconds > _MOST_SECONDS_PER_LINE

    def _log(self) -> None:
        self._logged = time.monotonic()
        if not self.recent.fresh:
            return
        self.log_training()
        evaluation, self.state.validated_step = self.recent.measure_fresh(), self.state.step
        self.log.add("online", **evaluation.summary(), skipped=self.stream.skipped)
        self.progress.scored(self.state.step, evaluation, self.stream.skipped)
        self.stopwatch.lap("logging")
