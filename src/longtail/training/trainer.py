"""Start a run, or pick it up where it stopped."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from longtail.config.resume import differences, with_first_choices, with_free_changes
from longtail.config.run import RunConfig
from longtail.config.sections import PublishOptions
from longtail.data.holdout import Learned
from longtail.data.inference.infer import Inference
from longtail.distributed.exchange import TorchExchange
from longtail.distributed.servers import cluster
from longtail.errors import InvalidValueError
from longtail.evaluation.model import TrainedRun
from longtail.files import PathLike
from longtail.outputs import is_kept_name
from longtail.run.fingerprints import Frames, of_files, of_frames
from longtail.run.folder import FollowerFolder, RunFolder, RunResult
from longtail.run.start import RunStart, Split
from longtail.run.state import EarlyStopping, TrainerState
from longtail.settings import WITH_SECRETS, absolute
from longtail.table.ranks import Ranks
from longtail.training import launcher, warm_start
from longtail.training.inputs import feed as live
from longtail.training.inputs.broadcast import BroadcastStream
from longtail.training.inputs.dataset import Dataset
from longtail.training.logs import metrics_log
from longtail.training.logs.progress import Progress
from longtail.training.loops.base import Session
from longtail.training.loops.checkpoints import CheckpointManager
from longtail.training.loops.epochs import Loop
from longtail.training.loops.online import OnlineSession
from longtail.training.loops.progressive import ProgressiveMetrics
from longtail.training.publishing.gate import StreamGate
from longtail.training.publishing.schedule import PublishSchedule
from longtail.training.ray.driver import Driver, check_can_start
from longtail.training.ray.loop import Republishing
from longtail.training.ray.work import QueuedDataset
from longtail.training.step import device
from longtail.training.step.local import Learner
from longtail.training.step.sharded import ShardedLearner
from longtail.training.vectors import fill_tables
from longtail.wording import printable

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
    config = frames.replacing_files_of(config)
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(launcher.joined(config))
        folder = RunFolder(out) if ranks.leads else FollowerFolder(out)
        earlier = ranks.run_on_all(lambda: _earlier_start(config, folder))
        launcher.check_same_folder(ranks, folder.path, earlier is not None)
        progress = stack.enter_context(Progress(quiet=not ranks.leads))
        stack.enter_context(device.seeded(config.train.device, config.seed))
        stack.enter_context(torch.enable_grad())
        reads_a_feed = config.is_online and ranks.leads
        feed = stack.enter_context(live.open_feed(config, progress.say)) if reads_a_feed else None
        launch = _Launch(folder, progress, frames, feed, ranks)
        return launch.resume(config, earlier) if earlier else launch.start(config)


def _earlier_start(config: RunConfig, folder: RunFolder) -> RunStart | None:
    folder.check_usable()
    _check_apart(config, absolute(folder.path).rstrip("/"))
    if earlier := folder.read_start():
        _refuse(folder, "other settings", differences(earlier.config, config))
    return earlier


class _Launch(NamedTuple):
    """An online run's leader has a `feed`. Any other run has a `Dataset`."""

    folder: RunFolder
    progress: Progress
    frames: Frames
    feed: live.Input | None
    ranks: Ranks

    def start(self, config: RunConfig) -> RunResult:
        source = RunFolder(config.warm_start).read_config() if config.warm_start else None
        config, data = _with_scales_of(source, config), None
        numbers, state, files = config.data.regression, {}, {}
        if config.is_online:
            config, found = self._resolved_online(config, source)
        else:
            learned = None
            if config.warm_start and source:
                earlier = RunFolder(config.warm_start)
                learned = warm_start.learned_by(earlier, source, earlier.read_sketch("own"))
            with ThreadPoolExecutor(1) as pool:  # Inference leaves a core idle.
                if config.train.tensorboard and metrics_log.has_tensorboard():
                    pool.submit(metrics_log.tensorboard_classes)
                hashed = pool.submit(of_files, config)
                data = self._dataset(config, source, learned)
            data.check_validation()
            config, found = data.config, data.found
            files = hashed.result() | dict(of_frames(config, self.frames))
            state["validated_on"] = data.describe_validation()
        if found:
            self.progress.columns(found, config.model.roles())
        first = _first_state(config).model_copy(
            update=state | {"suspects": tuple(found.suspects if found else ())}
        )
        if data:
            self.progress.say(f"Validating on {first.validated_on}")
        for label in (label for label in config.data.regression if label not in numbers):
            self.progress.say(f"The label {label!r} is a number, so it is learned by regression")
        split, platform = data.split if data else Split(), device.platform_of(config)
        start = RunStart(config=config, source=source, files=files, platform=platform, split=split)
        launcher.check_same_run(self.ranks, start)
        learner = self._learner(config)
        if config.warm_start and source:
            self.progress.warm_start(
                config.warm_start, warm_start.take_over(source, config, learner)
            )
        fill_tables(config, learner.model, source)
        return self._run(config, learner, data, start, first)

    def resume(self, config: RunConfig, start: RunStart) -> RunResult:
        folder, data = self.folder, None
        if config.is_online:
            config = with_free_changes(start.config, config)
        else:
            _refuse(folder, "data that has since changed", start.changed_data(config, self.frames))
            sketch = folder.read_sketch("source") if start.split.only_new else None
            learned = (
                warm_start.learned_by(folder, start.source, sketch)
                if start.source and sketch
                else None
            )
            data = self._dataset(
                with_first_choices(start.config, config), None, learned, start.split
            )
            config = data.config
        _refuse(folder, "other settings", differences(start.config, config))
        if folder.finished:
            self.progress.say(f"{folder.path} has finished this run already, and is left as it is")
            return self._finished(config)
        start.warn_of_another_platform(device.platform_of(config))
        return self._run(config, self._learner(config), data, start, None)

    def _finished(self, config: RunConfig) -> RunResult:
        result, options = self.folder.read_result(), config.publish
        if options.bundle and options.anyway and result.objection:
            self.ranks.run_on_leader(lambda: _publish_best(self.folder, options))
            return result.model_copy(update={"objection": None})
        if options.bundle:
            self.progress.say("Nothing is published again; `longtail export` does that")
        return result

    def _run(
        self,
        config: RunConfig,
        learner: Learner,
        data: Dataset | None,
        start: RunStart,
        first: TrainerState | None,
    ) -> RunResult:
        """Without a `first` state, the run is resumed."""
        resuming = first is None
        if config.train.precision == "bfloat16" and config.train.device == "cpu":
            device.warn_if_slow()
        if isinstance(data, QueuedDataset):
            return self._run_on_ray(learner, data, start, first)
        device.move(learner, config.train.device)
        folder, publishing = self.folder, PublishSchedule(config, learner, data)
        gate = publishing.gate if isinstance(publishing.gate, StreamGate) else None
        with publishing, folder.claim():
            stream = live.stream_of(self.feed, config, gate) if self.feed else None
            recent = ProgressiveMetrics(learner.model, gate) if config.is_online else None
            saves = CheckpointManager(folder, config, learner, *filter(None, [stream, recent]))
            _check_undisturbed(folder, start if resuming else None)
            if first is None:
                state = saves.resume()
                folder.write_config(config)
                epoch = "" if recent else f"epoch {state.position.epoch}, "
                self.progress.say(f"Resuming {folder.path} at {epoch}step {state.step:,}")
            else:
                state = first
                folder.begin(start, data.sketches() if data else {})
            parts = (config, folder, learner, saves, publishing, self.progress, state)
            relay = BroadcastStream(stream, self.ranks)
            session = (
                OnlineSession(*parts, stream=relay, recent=recent) if recent else Session(*parts)
            )
            if not resuming and (recent or config.warm_start):
                session.save()  # From here on, the source may go, and the feed's start is fixed.
            if isinstance(session, OnlineSession):
                return session.run()
            assert data
            return Loop(data, session).run()

    def _run_on_ray(
        self, learner: Learner, data: QueuedDataset, start: RunStart, first: TrainerState | None
    ) -> RunResult:
        """The servers always start from a checkpoint. The first is of the `learner` here."""
        config, folder = data.config, self.folder
        assert config.ray.address
        with (
            Republishing(config, learner, folder, data) as publishing,
            cluster.connected(config.ray.address, config.ray.threads) as actors,
            folder.claim(),
        ):
            _check_undisturbed(folder, None if first else start)
            if first is None:
                folder.write_config(config)
            else:
                folder.begin(start, data.sketches())
                CheckpointManager(folder, config, learner, data.queue).save(first)
            publishing.empty_tables()
            return Driver(actors, folder, data, publishing, self.progress).run()

    def _dataset(
        self,
        config: RunConfig,
        earlier: RunConfig | None,
        learned: Learned | None,
        split: Split | None = None,
    ) -> Dataset:
        if config.ray.address:
            check_can_start(self.frames)
        kind, frames = QueuedDataset if config.ray.address else Dataset, self.frames._asdict()
        return kind(config, earlier, learned, split, **frames, say=self.progress.say)

    def _learner(self, config: RunConfig) -> Learner:
        if isinstance(self.ranks, TorchExchange):
            return ShardedLearner(config, self.folder.path, self.ranks)
        return Learner(config, self.folder.path)

    def _resolved_online(
        self, config: RunConfig, earlier: RunConfig | None
    ) -> tuple[RunConfig, Inference | None]:
        """Only the leader has the inference."""
        feed, say = self.feed, self.progress.say
        found = self.ranks.run_on_all(
            lambda: live.resolve_against(feed, config, earlier, say) if feed else None
        )
        shared = self.ranks.gather(found and found[0].model_dump_json(context=WITH_SECRETS))[0]
        assert shared
        return found or (RunConfig.model_validate_json(shared), None)


def _publish_best(folder: RunFolder, options: PublishOptions) -> None:
    from longtail.training.publishing.publisher import Publisher  # Loads onnx.

    assert options.bundle
    run = TrainedRun(folder.path)
    with Publisher(options.bundle, run.config, run.model, options.quantize) as publisher:
        publisher.publish(run.origin.model_copy(update={"by": "train"}))


def _with_scales_of(source: RunConfig | None, config: RunConfig) -> RunConfig:
    """A warm-started network gives its regression labels in the units that it learned them in."""
    data = config.data
    kept = [
        n for n in data.labels if source and n in source.data.regression and n not in data.positive
    ]
    if not source or not kept:
        return config
    changes = {
        "regression": tuple(dict.fromkeys([*data.regression, *kept])),
        "scales": {name: source.data.scales[name] for name in kept} | data.scales,
    }
    return config.model_copy(update={"data": data.model_copy(update=changes)})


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


def _check_apart(config: RunConfig, out: str) -> None:
    if (bundle := config.publish.bundle) and _is_within(out, bundle):
        raise InvalidValueError(
            f"--publish {bundle} would hold the run too, and a bundle needs a folder of its own; "
            "choose another --publish"
        )
    if bundle and is_kept_name("run", bundle.removeprefix(f"{out}/").partition("/")[0]):
        raise InvalidValueError(f"{bundle} belongs to the run; choose another --publish")
    for flag, place in {"--out": out, "--publish": bundle}.items():
        for data in (*config.data.train, *config.data.valid):
            if place and _is_within(place, absolute(data)):
                raise InvalidValueError(
                    f"{place} is inside {data}, so its files would be read as data; "
                    f"choose another {flag}"
                )


def _is_within(place: str, folder: str) -> bool:
    return f"{place}/".startswith(f"{folder.rstrip('/')}/")


def _check_undisturbed(folder: RunFolder, start: RunStart | None) -> None:
    """The data was read before the folder was claimed, so that a mistake leaves no folder."""
    if folder.finished or folder.read_start() != start:
        raise InvalidValueError(
            f"another process has trained in {folder.path} meanwhile; run the command again"
        )
