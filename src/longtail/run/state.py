"""Where a run stands: what a checkpoint holds besides the model and its optimizers."""

import enum
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from longtail.config.run import ResolvedConfig
from longtail.data.features import FeatureSpec
from longtail.data.inference.leakage import Suspect
from longtail.run.results import Evaluation
from longtail.settings import Settings

_STEP_PHASES = ("reading", "lookups", "forward", "backward", "exchange", "optimizers")


class Verdict(enum.Enum):
    """What to do after a validation. The value is how the log puts it."""

    KEEP = "best so far"
    WAIT = ""
    CUT = "back to the best, with lower learning rates"
    STOP = "too little gain: stopping"


@dataclass(kw_only=True)
class EarlyStopping:
    """The early-stopping rule, and its state.

    After `patience` checks that gain no more than `min_gain` each, it cuts the rates, and after
    `max_cuts` cuts it stops.
    """

    patience: int
    max_cuts: int
    min_gain: float = 0.0
    best: float | None = None
    waited: int = 0
    cuts: int = 0

    @property
    def is_over(self) -> bool:
        """Whether the last verdict was to stop."""
        return self.waited >= max(self.patience, 1)

    def is_best(self, score: float) -> bool:
        """Whether a score beats all before it, however slightly; higher is better."""
        return self.best is None or score > self.best

    def judge(self, score: float) -> Verdict:
        """Take note of a validation score. A best one may yet have gained too little to go on."""
        is_best = self.is_best(score)
        gains = self.best is None or score > self.best + self.min_gain
        self.best, self.waited = score if is_best else self.best, 0 if gains else self.waited + 1
        if not self.is_over:
            return Verdict.KEEP if is_best else Verdict.WAIT
        if self.cuts == self.max_cuts:
            return Verdict.STOP
        self.cuts, self.waited = self.cuts + 1, 0
        return Verdict.CUT


class Best(Settings):
    """The best model so far. A checkpoint that is itself the best has None as its `version`."""

    version: int | None
    step: int
    valid: Evaluation
    table_rows: dict[str, int]


class Position(BaseModel):
    """How much of an epoch has been trained on. Its order follows from the seed and `epoch`."""

    epoch: int = 1
    batches: int = 0
    rows: int = 0


class Stretch(BaseModel):
    """The run's totals at the last line of training in the log, and the summed loss since."""

    samples: int = 0
    seconds: float = 0.0
    loss: float = 0.0


class TrainerState(BaseModel):
    """Where a run stands between two steps.

    Attributes:
        phases: seconds by what they were spent on.
        history_bytes: how much of `metrics.jsonl` tells of the run up to here.
        validated_on: which rows the best model's figures are from.
        held_out_learned: how many held-out rows it has learned since.
        published: whether the run has published a version.
        held_back: how many versions the gate has held back.
        objection: why it held back the last one, if it did.
        context: online, the version of the side tables and histories that goes with it.
        findings: what the report says of the best model, measured before it learned those rows.
        final: whether it has had its last touches, so that only the result is left to write.
    """

    stopping: EarlyStopping
    position: Position = Position()
    best: Best | None = None
    step: int = 0
    validated_step: int = 0
    samples: int = 0
    logged: Stretch = Stretch()
    phases: dict[str, float] = Field(default_factory=dict)
    history_bytes: int = 0
    validated_on: str = "validation rows"
    suspects: tuple[Suspect, ...] = ()
    held_out_learned: int = 0
    published: bool = False
    held_back: int = 0
    objection: str | None = None
    context: int | None = None
    findings: dict[str, Any] = Field(default_factory=dict)
    final: bool = False

    @property
    def seconds(self) -> float:
        """The time spent on reading the samples and training on them."""
        return sum(self.phases.get(phase, 0.0) for phase in _STEP_PHASES)

    @staticmethod
    def of(extra: Any, version: int) -> "TrainerState":
        """Reads the state from a checkpoint's `extra`."""
        state = TrainerState.model_validate(extra["trainer"])
        state.saved_as(version)
        return state

    def to_extra(self, config: ResolvedConfig) -> dict[str, Any]:
        """Returns the state as a checkpoint's `extra`."""
        return checkpoint_note(config) | {"trainer": self.model_dump(mode="json")}

    def saved_as(self, version: int) -> None:
        """Records the version under which this state was saved."""
        if self.best and self.best.version is None:
            self.best = self.best.model_copy(update={"version": version})

    def advance(self, epoch: int, rows: int, loss: float) -> None:
        """Count a step."""
        if epoch != self.position.epoch:
            self.position = Position(epoch=epoch)
        self.step += 1
        self.samples += rows
        self.logged.loss += loss * rows
        self.position.batches += 1
        self.position.rows += rows


def checkpoint_note(config: ResolvedConfig) -> dict[str, Any]:
    """Notes the features and labels for a checkpoint, so that a model is never fed other keys."""
    features = [[name, each.model_dump(mode="json")] for name, each in config.features.items()]
    return {"format_version": 1, "labels": list(config.data.labels), "features": features}


def is_of(extra: Any, config: ResolvedConfig) -> bool:
    """Whether a checkpoint's note is of this config's features and labels."""
    try:
        stored = FeatureSpec(features=dict(extra["features"])).features
    except ValidationError:
        return False
    same = list(stored.items()) == list(config.features.items())
    return same and extra["format_version"] == 1 and extra["labels"] == list(config.data.labels)
