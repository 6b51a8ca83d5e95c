"""Start a run, or pick it up where it stopped."""

import torch

from longtail.errors import InvalidValueError
from longtail.files import PathLike
from longtail.training import warm
from longtail.training.config import RunConfig
from longtail.training.dataset import Dataset
from longtail.training.folder import RunFolder, RunResult
from longtail.training.learner import Learner
from longtail.training.loop import Loop
from longtail.training.progress import Progress, printable
from longtail.training.saves import Saves
from longtail.training.start import RunStart, describe_start
from longtail.training.state import TrainerState
from longtail.training.stopping import EarlyStopping
from longtail.training.vectors import fill_tables

_SHOWN_CHANGES = 20


def train(config: RunConfig, out: PathLike) -> RunResult:
    """Train the run that `config` describes, and leave its best model in the folder `out`.

    If `out` holds that run already, it is resumed, or if it has finished, left as it is.

    Raises:
        Interrupted: Ctrl-C or SIGTERM came, and the run was saved.
    """
    folder = RunFolder(out)
    folder.check_usable()
    earlier = folder.read_start()
    with Progress() as progress, torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        if earlier is None:
            return _start(config, folder, progress)
        return _resume(config, folder, progress, earlier)


def _start(config: RunConfig, folder: RunFolder, progress: Progress) -> RunResult:
    source = RunFolder(config.warm_start).read_config() if config.warm_start else None
    data = Dataset(config, source.features if source else None)
    data.check_validation()
    progress.features(data.config.spec, data.reasons)
    start, learner = describe_start(data.config, source), Learner(data.config)
    if config.warm_start and source:
        progress.warm_start(config.warm_start, warm.take_over(source, data.config, learner))
    fill_tables(learner.model, source)
    stopping = EarlyStopping(patience=config.train.patience, max_cuts=config.train.lr_cuts)
    state, saves = TrainerState(stopping=stopping), Saves(folder, data.config, learner)
    with folder.claim():
        _check_undisturbed(folder, None)
        folder.begin(start, data.held_out())
        if source:
            saves.save(state)  # From here on, the source may go.
        folder.finish(result := Loop(data, learner, saves, progress, state).run())
    return result


def _resume(config: RunConfig, folder: RunFolder, progress: Progress, start: RunStart) -> RunResult:
    data = _same_data(config, folder, start)
    if folder.finished:
        progress.say(f"{folder.path} has finished this run already, and is left as it is")
        return folder.read_result()
    start.warn_of_another_platform()
    learner = Learner(data.config)
    saves = Saves(folder, data.config, learner)
    with folder.claim():
        _check_undisturbed(folder, start)
        state = saves.resume()
        folder.write_config(data.config)
        progress.say(f"Resuming {folder.path} at epoch {state.position.epoch}, step {state.step:,}")
        folder.finish(result := Loop(data, learner, saves, progress, state).run())
    return result


def _same_data(config: RunConfig, folder: RunFolder, start: RunStart) -> Dataset:
    """The run's data, unless the run is another one. The cheap checks come first."""
    _refuse(folder, "other settings", start.changed_settings(config, resolved=False))
    _refuse(folder, "data that has since changed", start.changed_files())
    data = Dataset(config, start.source.features if start.source else None, folder.read_held_out())
    _refuse(folder, "other settings", start.changed_settings(data.config, resolved=True))
    return data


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
