"""Start a run, or pick it up where it stopped."""

import contextlib
from typing import NamedTuple

from longtail.errors import InvalidValueError
from longtail.files import PathLike
from longtail.training import device, precision, warm
from longtail.training.config import RunConfig
from longtail.training.dataset import Dataset
from longtail.training.fingerprints import Frames
from longtail.training.folder import RunFolder, RunResult
from longtail.training.learner import Learner
from longtail.training.loop import Loop
from longtail.training.progress import Progress, printable
from longtail.training.publishing import Publishing
from longtail.training.saves import Saves
from longtail.training.session import Session
from longtail.training.start import RunStart, describe_start
from longtail.training.state import TrainerState
from longtail.training.stopping import EarlyStopping
from longtail.training.vectors import fill_tables

_SHOWN_CHANGES = 20
_NO_FRAMES = Frames()


def train(config: RunConfig, out: PathLike, frames: Frames = _NO_FRAMES) -> RunResult:
    """Train the run that `config` describes, and leave its best model in the folder `out`.

    If `out` holds that run already, it is resumed, or if it has finished, left as it is.

    Args:
        frames: data in memory, in place of the config's files.

    Raises:
        Interrupted: Ctrl-C or SIGTERM came, and the run was saved.
    """
    config, folder = frames.replacing_files_of(config), RunFolder(out)
    folder.check_usable()
    if earlier := folder.read_start():
        _refuse(folder, "other settings", earlier.changed_settings(config, resolved=False))
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(Progress())
        stack.enter_context(device.seeded(config.train.device, config.seed))
        launch = _Launch(folder, progress, frames)
        return launch.resume(config, earlier) if earlier else launch.start(config)


class _Launch(NamedTuple):
    folder: RunFolder
    progress: Progress
    frames: Frames

    def start(self, config: RunConfig) -> RunResult:
        source = RunFolder(config.warm_start).read_config() if config.warm_start else None
        data = Dataset(config, source.features if source else None)
        data.check_validation()
        config, reasons = data.config, data.reasons
        self.progress.features(config.spec, reasons, config.model.roles())
        start, learner = describe_start(config, source, self.frames), Learner(config)
        if config.warm_start and source:
            self.progress.warm_start(config.warm_start, warm.take_over(source, config, learner))
        fill_tables(learner.model, source)
        return self._run(config, learner, data, start, resuming=False)

    def resume(self, config: RunConfig, start: RunStart) -> RunResult:
        folder = self.folder
        _refuse(folder, "data that has since changed", start.changed_data(self.frames))
        inherited = start.source.features if start.source else None
        data = Dataset(start.with_its_sweep(config), inherited, folder.read_held_out())
        config = data.config
        _refuse(folder, "other settings", start.changed_settings(config, resolved=True))
        if folder.finished:
            self.progress.say(f"{folder.path} has finished this run already, and is left as it is")
            if config.publish.bundle:
                self.progress.say("Nothing is published again; `longtail export` does that")
            return folder.read_result()
        start.warn_of_another_platform(config)
        return self._run(config, Learner(config), data, start, resuming=True)

    def _run(
        self,
        config: RunConfig,
        learner: Learner,
        data: Dataset | None,
        start: RunStart,
        *,
        resuming: bool,
    ) -> RunResult:
        device.move(learner, config.train.device)
        folder, saves = self.folder, Saves(self.folder, config, learner)
        if config.train.precision == "bf16" and learner.model.net.device.type == "cpu":
            precision.warn_if_slow()
        with Publishing(config, learner) as publishing, folder.claim():
            _check_undisturbed(folder, start if resuming else None)
            if resuming:
                state = saves.resume()
                folder.write_config(config)
                epoch = f"epoch {state.position.epoch}, "
                self.progress.say(f"Resuming {folder.path} at {epoch}step {state.step:,}")
            else:
                state = _first_state(config)
                folder.begin(start, data.held_out() if data else None)
            parts = (config, folder, learner, saves, publishing, self.progress, state)
            session = Session(*parts)
            if not resuming and config.warm_start:
                session.save()  # From here on, the source may go.
            assert data
            return Loop(data, session).run()


def _first_state(config: RunConfig) -> TrainerState:
    options = config.train
    return TrainerState(
        stopping=EarlyStopping(patience=options.patience or 0, max_cuts=options.lr_cuts)
    )


def _refuse(folder: RunFolder, what: str, changes: list[str]) -> None:
    if not changes:
        return
    if folder.finished:
        raise InvalidValueError(
            f"{folder.path} holds a finished run with {what} ({printable(changes[0])}); "
            "choose another --out"
        )
    hidden = len(changes) - _SHOWN_CHANGES
    lines = [*map(printable, changes[:_SHOWN_CHANGES]), *([f"and {hidden} more"] * (hidden > 0))]
    raise InvalidValueError(
        "\n  ".join([f"{folder.path} holds an unfinished run with {what}:", *lines])
        + "\nUndo the changes to resume it, or else delete it or choose another --out."
    )


def _check_undisturbed(folder: RunFolder, start: RunStart | None) -> None:
    """The data was read before the folder was claimed, so that a mistake leaves no folder."""
    if folder.finished or folder.read_start() != start:
        raise InvalidValueError(
            f"another process has trained in {folder.path} meanwhile; run the command again"
        )
