"""Decides when a run publishes its model to a bundle, and asks the gate first."""

import contextlib
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from longtail.bundle.directory import Origin
from longtail.bundle.writer import RolledBackError
from longtail.config.run import ResolvedConfig
from longtail.data.context.store import ContextStore
from longtail.errors import LongtailError, LongtailWarning
from longtail.models.recommender import Recommender
from longtail.training.publishing.gate import Gate
from longtail.training.publishing.ranking import Objection

if TYPE_CHECKING:
    from longtail.training.publishing.publisher import Publisher

OnVerdict = Callable[[Objection | None], None]
"""Is told of each version: None if it is published, or else why it is held back."""

_ONLINE_SECONDS, _BATCH_SECONDS = 1.0, 30.0


class PublishSchedule:
    """Publishes a run's model at intervals, if it names a bundle. Entering checks that place.

    Attributes:
        is_stale: whether the model has changed since it was last published or held back.
    """

    def __init__(
        self, config: ResolvedConfig, model: Recommender, gate: Gate | None, store: ContextStore
    ) -> None:
        self._config, self._model, self._gate, self._store = config, model, gate, store
        usual = _ONLINE_SECONDS if config.is_online else _BATCH_SECONDS
        self._every = usual if config.publish.every is None else config.publish.every
        self._open = contextlib.ExitStack()
        self._publisher: Publisher | None = None
        self.is_stale, self._trouble, self._step = False, "", 0

    def __enter__(self) -> Self:
        if bundle := self._config.publish.bundle:
            from longtail.training.publishing.publisher import Publisher  # Loads onnx.

            _warn_of_sweeps(self._config)
            quantize = self._config.publish.quantize
            publisher = Publisher(bundle, self._config, self._model, quantize, self._store.tables)
            self._publisher = self._open.enter_context(publisher)
        if self._gate:
            self._open.callback(self._gate.close)
        self._time = time.monotonic()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def note_change(self, step: int) -> None:
        """Notes that the model is no longer the published one."""
        self.is_stale, self._step = self._publisher is not None, step

    def begin(self) -> None:
        """Lets the gate see, before an online run's first step, if its model is the served one."""
        if self._gate and self._publisher and not self._gate.objection(self._publisher.probe):
            self._gate.passed()

    def due(self) -> bool:
        """Whether the model has changed, and the interval has passed since the last try began."""
        return self.is_stale and time.monotonic() >= self._time + self._every

    def publish(
        self, origin: Origin, on_verdict: OnVerdict, refresh: Callable[[], object], *, last: bool
    ) -> None:
        """Publishes the model if it has changed and the gate lets it through.

        A failure is a warning, and is tried again later. The `last` time, an outage is waited out
        and any other failure raises.

        Args:
            origin: of the run. The step and the gate's figures are added.
            refresh: brings the model up to date, if it is only a copy.
        """
        if not self.is_stale or self._publisher is None:
            return
        self._publisher.waits |= last
        start = time.monotonic()
        try:
            if self._publisher.may_publish():
                refresh()
                self._judge_and_publish(self._publisher, origin, on_verdict)
            self.is_stale, self._trouble = False, ""
        except RolledBackError as error:
            self._warn_once("rollback", str(error))
        except LongtailError as error:
            if last:
                raise
            self._warn_once("failure", f"{error}; training goes on, and publishing is tried again")
        finally:
            # However slow publishing is, training gets at least as much time.
            end = time.monotonic()
            self._time = max(start, end + (end - start) - self._every)

    def _judge_and_publish(
        self, publisher: "Publisher", origin: Origin, on_verdict: OnVerdict
    ) -> None:
        gate, objection = self._gate, None
        if gate:
            gate.meet(publisher.last, waits=publisher.waits)
            objection = gate.objection(publisher.probe)
        if objection and not self._config.publish.anyway:
            on_verdict(objection)
            return
        figures = {"auc": gate.auc, "ndcg": gate.ndcg} if gate else {}
        if publisher.publish(origin.model_copy(update={"step": self._step, **figures})):
            if gate:
                gate.overruled() if objection else gate.passed()
            on_verdict(None)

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
