"""Starts a run, or picks it up where it stopped, and hands it to one of three loops."""

from typing import Any

import torch

from longtail.config.resume import differences
from longtail.config.run import ResolvedConfig, RunConfig
from longtail.config.sections import PublishOptions
from longtail.cpus import cores
from longtail.distributed.exchange import TorchExchange
from longtail.evaluation.runs import TrainedRun
from longtail.files import PathLike
from longtail.models.next_item import NextItemModel
from longtail.run.fingerprints import Frames
from longtail.run.folder import RunFolder, RunResult
from longtail.run.start import RunStart
from longtail.run.state import EarlyStopping, TrainerState
from longtail.training import warm_start
from longtail.training.inputs import TrainingData
from longtail.training.inputs.sequences import Sequences
from longtail.training.launcher import Launch, check_same, launched
from longtail.training.loops.base import D, Loop, TrainingJob
from longtail.training.loops.epochs import EpochLoop
from longtail.training.loops.online import OnlineLoop
from longtail.training.ray.loop import RayLoop
from longtail.training.step.device import platform_of
from longtail.training.step.local import LocalBackend
from longtail.training.step.sharded import ShardedBackend
from longtail.training.vectors import fill_tables

_NO_FRAMES = Frames()


def train(config: RunConfig, out: PathLike, frames: Frames = _NO_FRAMES) -> RunResult:
    """Trains the run that `config` describes, and leaves its best model in the folder `out`.

    If `out` holds that run already, it is resumed, or if it has finished, left as it is.

    Args:
        frames: data in memory, in place of the config's files.

    Raises:
        Interrupted: Ctrl-C or SIGTERM came, and the run was saved.
    """
    config = frames.replacing_files_of(config)
    loop: type[Loop[Any, Any]] = (
        OnlineLoop if config.is_online else RayLoop if config.ray.address else EpochLoop
    )
    data_type = Sequences if config.data.is_events and not config.is_online else loop.data_type
    with launched(config, out, frames) as launch:
        if (start := launch.earlier) is None:
            job = _new_job(config, data_type, launch)
        else:
            data = data_type.resume(config, start, launch)
            launch.folder.refuse_changes("other settings", differences(start.config, data.config))
            if launch.folder.finished:
                return _finished(data.config, launch)
            start.warn_of_another_platform(platform_of(data.config))
            job = TrainingJob(launch, data, start, _backend(data.config, launch), first=None)
        if isinstance(model := job.backend.model, NextItemModel):
            model.store = job.data.store
        job.backend.move_to_device()
        _leave_a_core_to_read(job)
        return loop.train(job)


def _leave_a_core_to_read(job: TrainingJob[Any]) -> None:
    """A linear model steps about as fast as rows are read, so the reader needs a core.

    Sharing one, it would hold up every parallel loop of the step.
    """
    schema, threads = job.backend.model.schema, torch.get_num_threads()
    is_linear = schema.wide and not (schema.fields or schema.sequences)
    if is_linear and threads >= max(cores(), 2):
        job.launch.cleanup.callback(torch.set_num_threads, threads)
        torch.set_num_threads(threads - 1)


def _new_job(config: RunConfig, data_type: type[D], launch: Launch) -> TrainingJob[D]:
    """Resolves the config against the data, and makes the model that the run starts with."""
    source = RunFolder(config.warm_start).read_config() if config.warm_start else None
    asked = warm_start.with_scales_of(source, config)
    data = data_type.start(asked, source, launch)
    first, config = _first_state(asked, data, launch), data.config
    start = RunStart(
        config=config,
        source=source,
        files=data.files,
        platform=platform_of(config),
        split=data.split,
    )
    check_same(launch.ranks, config, data.files)
    backend = _backend(config, launch)
    if config.warm_start and source:
        launch.progress.warm_start(config.warm_start, warm_start.take_over(source, config, backend))
        if statistics := backend.model.statistics:
            statistics.count_anew(keep=True)
            if (again := data.met_again()) != ():
                launch.progress.say(
                    "The ids' statistics are counted anew: the warm start has learned many of "
                    "these rows, or they lack a column that would tell"
                )
                statistics.forget(again)
    fill_tables(config, backend.model, source)
    return TrainingJob(launch, data, start, backend, first)


def _first_state(asked: RunConfig, data: TrainingData, launch: Launch) -> TrainerState:
    """Shows what was made of the data, and keeps what the summary will repeat."""
    config, say = data.config, launch.progress.say
    train = config.train
    stopping = EarlyStopping(
        patience=train.patience or 0, max_cuts=train.lr_cuts, min_gain=train.min_gain or 0
    )
    state = TrainerState(stopping=stopping)
    if data.found:
        launch.progress.columns(data.found, config.model.roles())
        state.suspects = tuple(data.found.suspects)
    if rows := data.describe_validation():
        say(f"Validating on {rows}")
        state.validated_on = rows
    for label in config.data.regression:
        if label not in asked.data.regression:
            say(f"The label {label!r} is a number, so it is learned by regression")
    return state


def _backend(config: ResolvedConfig, launch: Launch) -> LocalBackend:
    if isinstance(launch.ranks, TorchExchange):
        return ShardedBackend(config, launch.folder.path, launch.ranks)
    return LocalBackend(config, launch.folder.path)


def _finished(config: ResolvedConfig, launch: Launch) -> RunResult:
    """Leaves a finished run as it is, but publishes a held-back model if that is asked for."""
    folder, options = launch.folder, config.publish
    launch.progress.say(f"{folder.path} has finished this run already, and is left as it is")
    result = folder.read_result()
    if (bundle := options.bundle) and options.anyway and result.objection:
        launch.ranks.run_on_leader(lambda: _publish_best(folder, bundle, options))
        return result.model_copy(update={"objection": None})
    if bundle:
        launch.progress.say("Nothing is published again; `longtail export` does that")
    return result


def _publish_best(folder: RunFolder, bundle: str, options: PublishOptions) -> None:
    from longtail.training.publishing.publisher import Publisher  # Loads onnx.

    run = TrainedRun(folder.path)
    config = run.config.model_copy(update={"publish": options})
    with Publisher(bundle, config, run.model, options.quantize, run.store.tables) as publisher:
        publisher.publish(run.origin.model_copy(update={"by": "train"}))
