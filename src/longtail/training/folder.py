"""A run folder: `config.toml`, `checkpoints/`, and `result.json` once the run has finished."""

import contextlib
import fcntl
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from longtail.checkpoint.files import write_atomically
from longtail.data.settings import Settings
from longtail.errors import CheckpointError, InvalidValueError, LongtailWarning
from longtail.training.config import RunConfig
from longtail.training.metrics import Evaluation
from longtail.training.overrides import build_config, read_layer


class RunResult(Settings):
    """The contents of `result.json`.

    Attributes:
        version: the checkpoint version that holds the best model.
        step: the step at which that model was saved.
        valid: its metrics on the validation rows.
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


def checkpoint_note(config: RunConfig) -> dict[str, Any]:
    """Stored in each checkpoint, so that a model is never fed other keys than it learned."""
    features = [[name, each.model_dump(mode="json")] for name, each in config.features.items()]
    return {"format_version": 1, "labels": list(config.data.labels), "features": features}


class RunFolder:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.toml"
        self.checkpoints = path / "checkpoints"
        self._result_file = path / "result.json"

    @property
    def finished(self) -> bool:
        """Whether training ran to its end."""
        return self._result_file.exists() and self.config_file.exists()

    @property
    def has_checkpoint(self) -> bool:
        """Whether training got as far as a save."""
        return self.checkpoints.is_dir() and any(self.checkpoints.iterdir())

    def read_config(self) -> RunConfig:
        """The resolved config."""
        if not self.config_file.is_file():
            raise InvalidValueError(f"{self.path} is not a run; name the --out folder of a `train`")
        layer = read_layer(self.config_file)
        try:
            config = build_config(layer)
            config.spec  # noqa: B018
        except (InvalidValueError, ValidationError) as error:
            detail = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise InvalidValueError(f"{self.config_file} is not a run's config: {detail}") from None
        return config

    def read_result(self) -> RunResult:
        """What a finished run achieved."""
        try:
            return RunResult.model_validate_json(self._result_file.read_bytes())
        except ValidationError:
            raise CheckpointError(
                f"{self._result_file} is damaged or from a newer Longtail; restore it or upgrade"
            ) from None

    def check_usable(self) -> None:
        """Raise if training here would overwrite a finished run or someone's other files."""
        if self.finished:
            raise InvalidValueError(f"{self.path} holds a finished run; choose another --out")
        if self.config_file.exists():
            self.read_config()
        elif self.path.exists() and (not self.path.is_dir() or any(self.path.glob("[!.]*"))):
            raise InvalidValueError(f"{self.path} exists and is not a run; choose another --out")

    @contextlib.contextmanager
    def claim(self, config: RunConfig) -> Iterator[None]:
        """Start a run here, and keep other trainers out until the block ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock():
            self.check_usable()
            if self.has_checkpoint:
                self._start_again(config)
            write_atomically(self.config_file, config.to_toml().encode())
            yield

    def finish(self, result: RunResult) -> None:
        """Mark the run as finished."""
        write_atomically(self._result_file, result.model_dump_json(indent=2).encode() + b"\n")

    def _start_again(self, config: RunConfig) -> None:
        if self.read_config() != config:
            raise InvalidValueError(
                f"{self.path} holds an unfinished run with other settings or data; "
                "delete it, or choose another --out"
            )
        message = f"{self.path} holds an unfinished run; training it again from the start"
        warnings.warn(message, LongtailWarning, stacklevel=2)
        shutil.rmtree(self.checkpoints)

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            descriptor = os.open(self.path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidValueError(
                    f"another process is training in {self.path}; wait, or choose another --out"
                ) from None
            yield
