"""When a run publishes its model to a bundle."""

import contextlib
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from longtail.bundle.directory import Origin
from longtail.bundle.writer import RolledBackError
from longtail.config.run import ResolvedConfig
from longtail.errors import LongtailError, LongtailWarning
from longtail.training.inputs.dataset import Dataset
from longtail.training.publishing.gate import EpochGate, Gate, StreamGate
from longtail.training.publishing.ranking import Objection
from longtail.training.step.local import Learner

if TYPE_CHECKING:
    from longtail.training.publishing.publisher import Publisher

_ONLINE_SECONDS, _BATCH_SECONDS = 1.0, 30.0


class PublishSchedule:
    """Does nothing for a run that names no bundle. Entering it checks the bundle's place.

    Args:
        data: None for an online run.

    Attributes:
        gate: None if nothing is published, or if no label can judge the scores.
        on_verdict: is told of each version: None if it is published, or else why it is held back.
    """

    def __init__(self, config: ResolvedConfig, learner: Learner, data: Dataset | None) -> None:
        self._config, self._model, every = config, learner.model, config.publish.every
        usual = _ONLINE_SECONDS if config.is_online else _BATCH_SECONDS
        self._every = usual if every is None else every
        self._open = contextlib.ExitStack()
        self._publisher: Publisher | None = None
        self._stale, self._trouble, self._step = False, "", 0
        self.on_verdict: Callable[[Objection | None], None] = lambda _: None
        self.gate: Gate | None = None
        if config.publish.bundle and not config.is_retrieval:
            parts = config, learner.model, learner.storage.spill
            self.gate = EpochGate(*parts, data) if data else StreamGate(*parts)

    def __enter__(self) -> Self:
        if bundle := self._config.publish.bundle:
            from longtail.training.publishing.publisher import Publisher  # Loads onnx.

            _warn_of_sweeps(self._config)
            quantize = self._config.publish.quantize
            publisher = Publisher(bundle, self._config, self._model, quantize=quantize)
            self._publisher = self._open.enter_context(publisher)
        if self.gate:
            self._open.callback(self.gate.close)
        if isinstance(self.gate, StreamGate):  # It compares the rows as they are read.
            self.gate.meet(None, waits=True)
        self._time = time.monotonic()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def note_change(self, step: int) -> None:
        """The model is no longer the published one."""
        self._stale, self._step = self._publisher is not None, step

    def begin(self) -> None:
        """Before an online run's first step, let the gate see if its model is the served one."""
        if self.gate and self._publisher and not self.gate.objection(self._publisher.probe):
            self.gate.passed()

    def due(self) -> bool:
        """Whether there is news, and the interval has passed since the last attempt began."""
        return self._stale and time.monotonic() >= self._time + self._every

    def attempt(self) -> None:
        """Publish any news. If that fails, training goes on, and tries again."""
        try:
            self.publish()
        except LongtailError as error:
            self._warn_once("failure", f"{error}; training goes on, and publishing is tried again")

    def finish(self) -> None:
        """Publish any news for the last time, so wait for a store that is down."""
        if self._publisher:
            self._publisher.waits = True
        self.publish()

    def publish(self) -> None:
        """Publish any news that the gate lets through, or raise."""
        if not self._stale or self._publisher is None:
            return
        start = time.monotonic()
        try:
            if self._publisher.may_publish():
                self._judge_and_publish(self._publisher)
            self._stale, self._trouble = False, ""
        except RolledBackError as error:
            self._warn_once("rollback", str(error))
        finally:
            # However slow publishing is, training gets at least as much time.
            end = time.monotonic()
            self._time = max(start, end + (end - start) - self._every)

    def _judge_and_publish(self, publisher: "Publisher") -> None:
        gate, objection = self.gate, None
        if gate:
            gate.meet(publisher.last, waits=publisher.waits)
            objection = gate.objection(publisher.probe)
        if objection and not self._config.publish.anyway:
            self.on_verdict(objection)
            return
        if publisher.publish(Origin(by="train", step=self._step, auc=gate.auc if gate else {})):
            if gate:
                gate.overruled() if objection else gate.passed()
            self.on_verdict(None)

    def _warn_once(self, trouble: str, message: str) -> None:
        if trouble != self._trouble:
            warnings.warn(message, LongtailWarning, stacklevel=3)
        self._trouble = trouble


def _warn_of_sweeps(config: ResolvedConfig) -> None:
    options = config.optimizer
    rules = [options.tables, options.wide, *options.features.values()]
    if options.auto_shrink or any(getattr(rule, "shrink", None) for rule in rules):
        warnings.warn(
            "the row sweep changes every row, so each published version holds whole tables; "
            "set optimizer.auto_shrink=false and no `shrink` to publish only what was trained",
            LongtailWarning,
            stacklevel=2,
        )
