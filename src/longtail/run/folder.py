"""A run folder, on disk or at a URL. docs/training.md lists its files."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from longtail import checkpoint
from longtail.bundle.directory import is_bundle
from longtail.checkpoint.directory import Directory, prune
from longtail.checkpoint.files import open_folder
from longtail.checkpoint.manifest import BadVersionError
from longtail.config.layers import read_layer, validated
from longtail.config.run import ResolvedConfig
from longtail.data.census import Sketch
from longtail.data.features.summaries import Summaries
from longtail.data.inference.leakage import Suspect
from longtail.errors import (
    CheckpointError,
    InvalidValueError,
    LongtailWarning,
    StateError,
    StorageError,
)
from longtail.files import PathLike
from longtail.models.custom import opened_runs
from longtail.outputs import check_output
from longtail.run.results import Evaluation
from longtail.run.start import RunStart
from longtail.run.state import Best, TrainerState, is_of
from longtail.settings import Settings
from longtail.wording import printable

_CONFIG, _START, _RESULT = "config.toml", "start.json", "result.json"
_REPORT = "report.html"
_ROWS, _SUMMARIES = "rows.safetensors", "summaries.json"
_PUBLISHED = (_CONFIG, _START, _RESULT, _REPORT, _ROWS, _SUMMARIES)
_EARLIER = ".earlier-histories"  # Those of a warm start, which only resuming needs.
_SCRATCH = (".held-out", _EARLIER, *(f".{name}." for name in _PUBLISHED))
_SHOWN_CHANGES = 20

_Record = TypeVar("_Record", bound=Settings)


class RunResult(Settings):
    """The contents of `result.json`.

    Attributes:
        version: the checkpoint version that holds the best model.
        step: the step at which that model was saved.
        valid: its metrics on the validation rows.
        validated_on: which rows those are.
        held_out_learned: how many held-out rows it has learned since.
        suspects: the columns that may leak a label.
        held_back: how many versions were not published, being clearly worse.
        objection: why the last one was not, if so.
        table_rows: its rows, by table.
        samples: rows trained on in the whole run, counted once for each epoch.
        seconds: the time spent reading those rows and training on them.
    """

    format_version: Literal[1] = 1
    version: int
    step: int
    valid: Evaluation
    table_rows: dict[str, int]
    samples: int
    seconds: float
    validated_on: str = "validation rows"
    held_out_learned: int = 0
    suspects: tuple[Suspect, ...] = ()
    held_back: int = 0
    objection: str | None = None

    @staticmethod
    def of(state: TrainerState) -> "RunResult":
        """Builds the result from a saved state that has a best model."""
        assert state.best
        names = RunResult.model_fields.keys() - Best.model_fields.keys() - {"format_version"}
        return RunResult(**dict(state.best), **{name: getattr(state, name) for name in names})


class RunSummaries(Settings):
    """The contents of `summaries.json`."""

    format_version: Literal[1] = 1
    features: Summaries


class RunFolder:
    """The files of one run."""

    def __init__(self, path: PathLike) -> None:
        self.files = open_folder(path)
        self.path = self.files.where()
        self.config_file = self.files.where(_CONFIG)
        self.report_file = self.files.where(_REPORT)
        self.checkpoints = self.files.where("checkpoints")
        self.context = self.files.where("context")
        self.earlier_histories = self.files.where(_EARLIER)

    @property
    def finished(self) -> bool:
        """Whether training ran to its end."""
        return self.files.exists(_RESULT) and self.files.exists(_CONFIG)

    @property
    def has_checkpoint(self) -> bool:
        """Whether training got to the end of a save."""
        return self.files.exists(_CONFIG) and bool(Directory(self.checkpoints).versions())

    @property
    def has_earlier_histories(self) -> bool:
        return _EARLIER in self.files.names()

    def read_config(self) -> ResolvedConfig:
        """Reads the run's resolved config."""
        if not self.files.exists(_CONFIG):
            why = ", but a bundle" if is_bundle(self.path) else ""
            why = why if why or self.files.exists("") else ": it does not exist"
            raise InvalidValueError(
                f"{self.path} is not a run{why}; name the --out folder of a `train`"
            )
        opened_runs.add(Path(self.path).resolve())
        layer = read_layer(self.config_file)
        try:
            config = validated(ResolvedConfig, layer)
            config.spec  # noqa: B018
        except (InvalidValueError, ValidationError) as error:
            detail = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise InvalidValueError(f"{self.config_file} is not a run's config: {detail}") from None
        return self._with_summaries(config)

    def read_start(self) -> RunStart | None:
        """Reads how the run started, or returns None if it has saved nothing that could be lost."""
        if not self.finished and not self.has_checkpoint:
            return None
        start = self._read(_START, RunStart)
        return start.model_copy(update={"config": self._with_summaries(start.config)})

    def read_result(self) -> RunResult:
        """Reads the result of a finished run."""
        return self._read(_RESULT, RunResult)

    def read_sketches(self) -> dict[str, Sketch]:
        """Reads the sketches of the rows that the run ("own") and earlier ones have learned."""
        if not self.files.exists(_ROWS):
            return {}
        try:
            arrays = safetensors.numpy.load(self.files.read(_ROWS).tobytes())
        except safetensors.SafetensorError:
            raise CheckpointError(f"{self.files.where(_ROWS)} is damaged; restore it") from None
        return {name: Sketch(array[:-1], array[-1]) for name, array in arrays.items()}

    def load_best(
        self, config: ResolvedConfig, model: Any, optimizers: Sequence[Any] = ()
    ) -> checkpoint.LoadReport:
        """Load the run's best model, having made sure that it was trained on `config`'s keys."""
        version = self.read_result().version if self.finished else self._best_so_far(config)
        report = checkpoint.load(self.checkpoints, model, optimizers, version=version, strict=False)
        if not is_of(report.extra, config):
            raise CheckpointError(
                f"the features or labels in {self.config_file} are not those that the model "
                "was trained with; undo the edit, or train a new run from that file"
            )
        if differences := report.differences():
            raise CheckpointError(
                f"{self.config_file} does not describe the saved model ({differences[0]}); "
                "undo the edit"
            )
        return report

    def check_usable(self) -> None:
        """Raise if training here would overwrite someone's other files."""
        check_output(self.path)
        if not self.files.exists(_CONFIG):
            if self._has_other_files():
                raise InvalidValueError(
                    f"{self.path} exists and is not a run; choose another --out"
                )
        elif not self.has_checkpoint:
            self.read_config()

    def refuse_changes(self, what: str, changes: Sequence[str]) -> None:
        """Raises if there are `changes` that keep a command from resuming the run here."""
        if not changes:
            return
        if self.finished:
            raise InvalidValueError(
                f"{self.path} holds a finished run with {what} ({printable(changes[0])}); "
                "choose another --out"
            )
        hidden = len(changes) - _SHOWN_CHANGES
        lines = [*map(printable, changes[:_SHOWN_CHANGES]), *[f"and {hidden} more"] * (hidden > 0)]
        raise InvalidValueError(
            "\n  ".join([f"{self.path} holds an unfinished run with {what}:", *lines])
            + "\nUndo the changes to resume it, or else delete it or choose another --out."
        )

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other trainers out until the block ends."""
        with contextlib.ExitStack() as stack:
            try:
                with self.writing():
                    self.files.make()
                    self.files.outlast_dead_writer()
                    stack.enter_context(self.files.locked())
                    for place in (self.checkpoints, self.context, self.earlier_histories):
                        open_folder(place).outlast_dead_writer()
            except StateError:
                raise InvalidValueError(
                    f"another process is training in {self.path}; wait, or choose another --out"
                ) from None
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failure to write, such as on a full disk, into one message with the way out."""
        try:
            yield
        except OSError as error:
            cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
            failure = StorageError(
                f"cannot write to {self.path}: {cause.strerror or cause}. Nothing that was saved "
                "is lost; once that is put right, run the same command to carry on"
            )
            failure.errno = cause.errno
            raise failure from error

    def write_config(self, config: ResolvedConfig) -> None:
        """Write `config.toml`, which makes the folder a run."""
        self._publish(_CONFIG, config.to_toml().encode())

    def write_report(self, page: str) -> None:
        """Replace `report.html`."""
        self._publish(_REPORT, page.encode())

    def begin(self, start: RunStart, sketches: Mapping[str, Sketch]) -> None:
        """Write what resuming and a later warm start need besides a checkpoint."""
        self.write_config(start.config)
        self._remove(_EARLIER)
        self._publish(_START, start.model_dump_json(indent=2).encode() + b"\n")
        summaries = RunSummaries(features=start.config.data.summaries)
        self._publish(_SUMMARIES, summaries.model_dump_json().encode() + b"\n")
        self.write_sketches(sketches)

    def write_sketches(self, sketches: Mapping[str, Sketch]) -> None:
        """Replaces what `read_sketches` reads."""
        if arrays := {name: np.append(one.hashes, one.bound) for name, one in sketches.items()}:
            self._publish(_ROWS, safetensors.numpy.save(arrays))

    def finish(self, result: RunResult) -> None:
        """Mark the run as finished, and only then drop what resuming would have needed."""
        self._publish(_RESULT, result.model_dump_json(indent=2).encode() + b"\n")
        with self.writing():
            prune(self.checkpoints, keep={result.version})
            for name in self.files.names():
                if name.startswith(_SCRATCH):
                    self.files.remove(name)

    def _with_summaries(self, config: ResolvedConfig) -> ResolvedConfig:
        if not self.files.exists(_SUMMARIES):
            return config
        data = config.data.with_summaries(self._read(_SUMMARIES, RunSummaries).features)
        return config.model_copy(update={"data": data})

    def _best_so_far(self, config: ResolvedConfig) -> int:
        directory = Directory(self.checkpoints)
        for version in reversed(directory.versions()):
            with contextlib.suppress(BadVersionError):
                best = TrainerState.of(directory.manifest(version).extra, version).best
                break
        else:
            raise CheckpointError(f"the run {self.path} has no saved model yet; finish training")
        model = "best model so far" if best else "latest model, which was never validated"
        message = f"the run {self.path} is not finished; using its {model}"
        if not config.is_online:  # Which never finishes.
            warnings.warn(message, LongtailWarning, stacklevel=4)
        return best.version if best and best.version else version

    def _has_other_files(self) -> bool:
        try:
            return any(not name.startswith(".") for name in self.files.names())
        except NotADirectoryError:
            return True

    def _read(self, name: str, kind: type[_Record]) -> _Record:
        try:
            return kind.model_validate_json(self.files.read(name).tobytes())
        except FileNotFoundError:
            problem = "is missing; restore it, or choose another --out"
        except ValidationError:
            problem = "is damaged or from a newer Longtail; restore it or upgrade"
        raise CheckpointError(f"{self.files.where(name)} {problem}")

    def _remove(self, name: str) -> None:
        with self.writing():
            self.files.remove(name)

    def _publish(self, name: str, data: bytes) -> None:
        with self.writing():
            self.files.publish(name, data)


class FollowerFolder(RunFolder):
    """A run's folder on a rank other than the leader, which writes only its tables' rows."""

    def claim(self) -> Any:
        return contextlib.nullcontext()

    def finish(self, result: RunResult) -> None:
        pass

    def _remove(self, name: str) -> None:
        pass

    def _publish(self, name: str, data: bytes) -> None:
        pass
