"""The scores that online training gave its latest rows, just before it trained on them."""

from typing import Any

import numpy as np
import torch

from longtail.data.batch import Batch
from longtail.evaluation.model import evaluator_for, logits_of
from longtail.models.recommender import Recommender
from longtail.run.results import Evaluation
from longtail.training.publishing.gate import StreamGate

ROWS = 50_000


class ProgressiveMetrics:
    """Keeps the last `ROWS` rows' scores and targets, and is saved with the checkpoints.

    It shows the gate each batch, and saves the gate's older rows too.

    Attributes:
        fresh: how many rows have come since the last `measure_fresh`.
    """

    _saved_as = "Recent"  # Checkpoints match its state by this name.

    def __init__(self, model: Recommender, gate: StreamGate | None) -> None:
        self.fresh = 0
        self._model, self._gate = model, gate
        self._idle_gate = None  # Its state, for when the run publishes again.
        self._parts: list[dict[str, Any]] = []

    def add(self, batch: Batch) -> None:
        """Score a batch as a server would."""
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
        self.fresh += len(batch)

    def measure_fresh(self) -> Evaluation:
        """The metrics of the rows since the last call."""
        evaluation, self.fresh = self.measure(self.fresh), 0
        return evaluation

    def measure(self, rows: int = ROWS) -> Evaluation:
        """The metrics of the last `rows` rows; none if they weigh nothing."""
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
