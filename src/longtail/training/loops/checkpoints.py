"""Saves a run's checkpoints when they are due, prunes them, and loads them."""

import time

from longtail.checkpoint.directory import prune
from longtail.config.run import ResolvedConfig
from longtail.errors import CheckpointError
from longtail.run.folder import RunFolder
from longtail.run.state import TrainerState
from longtail.training.step import Backend


class CheckpointManager:
    """Keeps the last two checkpoints, so that either alone resumes the run.

    Each needs the best model of its time as well, since a plateau returns to it.

    Attributes:
        step, version: of the checkpoint that was last saved or resumed from.
    """

    def __init__(
        self, folder: RunFolder, config: ResolvedConfig, backend: Backend, *others: object
    ) -> None:
        """Starts with no checkpoint. The state dicts of `others` are saved in each one too."""
        self._folder, self._config, self._backend = folder, config, backend
        self._others = others
        self._needed: set[int] = set()  # To resume from the last checkpoint.
        self.step, self.version, self._time = 0, 0, time.monotonic()

    def due(self, state: TrainerState) -> bool:
        """Whether the checkpoint interval has passed. Time spent on saving does not count."""
        steps, seconds = state.step - self.step, time.monotonic() - self._time
        return steps > 0 and self._config.train.checkpoint_due(steps, seconds)

    def save(self, state: TrainerState) -> None:
        """Add a checkpoint, and drop those that it makes needless."""
        path, before = self._folder.checkpoints, self._needed
        with self._folder.writing():
            version = self._backend.save(path, self._others, state.to_extra(self._config))
            state.saved_as(version)
            keep = before | _needs(state, version)
            self._backend.ranks.run_on_leader(lambda: prune(path, keep=keep, written=version))
        self._note(state, version)

    def resume(self) -> TrainerState:
        """Load the newest whole checkpoint."""
        try:
            report = self._backend.load(self._folder.checkpoints, self._others, None)
        except CheckpointError as error:
            way_out = f"Restore its checkpoints, or delete {self._folder.path} to start again."
            raise CheckpointError(f"the run cannot resume: {error}\n{way_out}") from None
        state = TrainerState.of(report.extra, report.version)
        self._note(state, report.version)
        return state

    def go_back(self, version: int) -> None:
        """Loads only the model and optimizers of a version. The data and random numbers move on."""
        self._backend.load(self._folder.checkpoints, (), version)

    def _note(self, state: TrainerState, version: int) -> None:
        self._needed = _needs(state, version)
        self.step, self.version, self._time = state.step, version, time.monotonic()


def _needs(state: TrainerState, version: int) -> set[int]:
    return {version, state.best.version} if state.best and state.best.version else {version}
