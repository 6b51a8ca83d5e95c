"""How a run started, and the checks that a resumed run is still that run."""

import hashlib
import os
import reprlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch

import longtail
from longtail import _core
from longtail.data.settings import Settings
from longtail.errors import LongtailWarning
from longtail.training.config import RunConfig

_MAY_CHANGE = ("train.checkpoint_every",)
_FITTED = ("features.", "train.validate_every", "optimizer.auto_shrink")

_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


class Fingerprint(Settings):
    """A data file's contents. While its `stamp` (inode and times) holds, it need not be read."""

    size: int
    sha256: str
    stamp: str


class RunStart(Settings):
    """The contents of `start.json`.

    Attributes:
        config: the resolved config, out of reach of edits to `config.toml`.
        source: the config of the run that this one was warm-started from.
        files: the data, by path.
        platform: whatever else decides the last bits of the result.
    """

    format_version: Literal[1] = 1
    config: RunConfig
    source: RunConfig | None
    files: dict[str, Fingerprint]
    platform: dict[str, str]

    def changed_settings(self, config: RunConfig, *, resolved: bool) -> list[str]:
        """A line for each difference. Until it is resolved, a config lacks the fitted settings."""
        passed = _MAY_CHANGE if resolved else _MAY_CHANGE + _FITTED
        was, now = (dict(_flat(each.model_dump(mode="json"))) for each in (self.config, config))
        return [
            f"{key}: {_difference(was.get(key), now.get(key))}"
            for key in was | now
            if was.get(key) != now.get(key) and not key.startswith(passed)
        ]

    def changed_files(self) -> list[str]:
        """A line for each data file that no longer has the same bytes."""
        changes = {path: _change(path, was) for path, was in self.files.items()}
        return [f"{path}: {change}" for path, change in changes.items() if change]

    def warn_of_another_platform(self) -> None:
        """Resuming is right anywhere, but exact only where the run started."""
        changes = [
            f"{key} was {self.platform.get(key)}, is now {now}"
            for key, now in _platform().items()
            if self.platform.get(key) != now
        ]
        if changes:
            message = f"the result may differ from an uninterrupted run's: {'; '.join(changes)}"
            warnings.warn(message, LongtailWarning, stacklevel=2)


def describe_start(config: RunConfig, source: RunConfig | None) -> RunStart:
    """The start of a run with this resolved config. Reads the bytes of all its data."""
    paths = dict.fromkeys([*config.data.train, *config.data.valid])
    files = {path: _fingerprint(path) for path in paths}
    return RunStart(config=config, source=source, files=files, platform=_platform())


def _platform() -> dict[str, str]:
    return {
        "longtail": longtail.__version__,
        "torch": str(torch.__version__),
        "threads": str(torch.get_num_threads()),
        "instruction set": _core.current_isa(),
    }


def _fingerprint(path: str) -> Fingerprint:
    status = os.stat(path)
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return Fingerprint(size=status.st_size, sha256=digest, stamp=_stamp(status))


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _change(path: str, was: Fingerprint) -> str | None:
    if not os.path.isfile(path):
        return "is gone"
    status = os.stat(path)
    if status.st_size != was.size:
        return f"had {was.size:,} bytes, has now {status.st_size:,}"
    if _stamp(status) != was.stamp and _fingerprint(path).sha256 != was.sha256:
        return "has other contents"
    return None


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _difference(was: Any, now: Any) -> str:
    """Long lists are shown from their first difference on."""
    if isinstance(was, list) and isinstance(now, list):
        same = next(i for i in range(len(was) + 1) if was[i : i + 1] != now[i : i + 1])
        if same >= _SHORT.maxlist:
            return f"after {same} equal items, {_difference(was[same:], now[same:])}"
    before, after = ("not set" if each is None else _SHORT.repr(each) for each in (was, now))
    return f"was {before}, is now {after}"
