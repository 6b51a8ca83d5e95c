"""How a run started, and the checks that a resumed run is still that run."""

import reprlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import field_validator

from longtail.config.ray import RayOptions
from longtail.config.run import RunConfig
from longtail.config.sections import PublishOptions
from longtail.config.storage import StorageOptions
from longtail.data.inference.columns import by_pattern
from longtail.data.options import DataOptions
from longtail.errors import LongtailWarning
from longtail.run import fingerprints
from longtail.run.fingerprints import Fingerprint, Frames
from longtail.settings import Settings
from longtail.urls import redacted_names

# By section, the settings that do not decide what is learned, or only its last bits.
_FREE = {
    "data": ("skip_bad_rows", "prefetch"),
    "train": ("checkpoint_every", "compile", "device", "micro_batches", "tensorboard", "timeout"),
    "online": ("wait", "stop_when_idle", "kafka_config"),
    "publish": tuple(PublishOptions.model_fields),
    "storage": tuple(StorageOptions.model_fields),
    "ray": tuple(RayOptions.model_fields),
}
_FREE_KEYS = tuple(f"{section}.{key}" for section, keys in _FREE.items() for key in keys)
_KEPT_UNLESS_SET = ("calibrate", "learn_held_out")
_FITTED_UNLESS_SET = (
    *(f"train.{key}" for key in ("epochs", "batch_size", "validate_every", "patience")),
    "optimizer.auto_shrink",
    "optimizer.schedule.steps",
    *(f"train.{key}" for key in _KEPT_UNLESS_SET),
    *(f"data.{key}" for key in ("cache", "time", "weight_unit", "limits", "backslashes")),
    "features.",
)
_COMPLETED = (
    *(f"data.{key}" for key in ("regression", "scales", "rates", "unused", "per_file")),
    "data.default_decimal",
    *(f"model.{key}" for key in ("histories", "user", "item")),
)

_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


class Split(Settings):
    """What was decided as a run started. A resumed run keeps to it.

    Attributes:
        share, since: as a `Sieve` has them.
        only_new: only rows that the source of a warm start has not learned are held out.
        by_features: rows with the same features are held out together.
        all_old: that source has learned the validation rows, so the figures are too good.
        copies: the numbers of the training inputs that are not read.
        overlapping: the names of those whose rows are dropped if a larger input has them.
        has_valid: whether rows that the validation data has are dropped.
        rows: how many an epoch has.
    """

    share: float = 0
    since: float | None = None
    only_new: bool = False
    by_features: bool = False
    all_old: bool = False
    copies: tuple[int, ...] = ()
    overlapping: tuple[str, ...] = ()
    has_valid: bool = False
    rows: int = 0


class RunStart(Settings):
    """The contents of `start.json`.

    Attributes:
        config: the resolved config, out of reach of edits to `config.toml`.
        source: the config of the run that this one was warm-started from.
        files: the data, by path.
        split: which of its rows are trained on.
        platform: whatever else decides the last bits of the result.
    """

    format_version: Literal[1] = 1
    config: RunConfig
    source: RunConfig | None
    files: dict[str, Fingerprint]
    platform: dict[str, str]
    split: Split = Split()

    @field_validator("files")
    @classmethod
    def _redact(cls, files: dict[str, Fingerprint]) -> dict[str, Fingerprint]:
        return {name: files[path] for name, path in redacted_names(files).items()}

    def changed_settings(self, config: RunConfig, *, resolved: bool) -> list[str]:
        """A line for each difference. Until it is resolved, a config lacks the fitted settings."""
        features = by_pattern(config.features, self.config.features)
        features = {
            n: f
            for n, f in features.items()
            if n in self.config.features or n not in self.config.data.unused
        }
        config = config.model_copy(update={"features": features})
        was, now = (dict(_flat(each.model_dump(mode="json"))) for each in (self.config, config))
        keys = [key for key in was | now if not key.startswith(_FREE_KEYS)]
        if bool(self.config.ray.address) != bool(config.ray.address):
            keys.append("ray.address")  # A work queue's place in the data is not one process's.
        if not resolved:
            given = dict(_flat(config.model_dump(exclude_unset=True, exclude_none=True)))
            keys = [k for k in keys if k in given or not k.startswith(_FITTED_UNLESS_SET)]
            keys = [key for key in keys if not key.startswith(_COMPLETED)]
        differing = (key for key in keys if was.get(key) != now.get(key))
        return [f"{key}: {_difference(was.get(key), now.get(key))}" for key in differing]

    def changed_data(self, config: RunConfig, frames: Frames) -> list[str]:
        """A line for each file or frame that is not as it was."""
        reachable = self.config.model_copy(update={"data": _with_urls_of(config, self.config)})
        return list(fingerprints.changes(reachable, frames, self.files))

    def continued_by(self, config: RunConfig) -> RunConfig:
        """The config as it was resolved at the start, with the changes that are free to make."""
        sections = {
            name: getattr(self.config, name).model_copy(
                update={key: getattr(getattr(config, name), key) for key in keys}
            )
            for name, keys in _FREE.items()
        }
        was, now = sections["data"], config.data
        completed = {
            "regression": tuple(dict.fromkeys(was.regression + now.regression)),
            "scales": was.scales | now.scales,
            "rates": was.rates | now.rates,
        }
        sections["data"] = was.model_copy(update=completed)
        sections["model"] = config.model.resolved(self.config.spec, self.config.tasks)
        return self.config.model_copy(update=sections)

    def with_its_choices(self, config: RunConfig) -> RunConfig:
        """With what was fitted to this run's data, and its sweep, which publishing would alter."""
        was = self.continued_by(config)
        optimizer = config.optimizer.model_copy(update={"auto_shrink": was.optimizer.auto_shrink})
        train = config.train.model_copy(update=was.train.model_dump(include={*_KEPT_UNLESS_SET}))
        changes = {"features": was.features, "optimizer": optimizer, "train": train}
        return config.model_copy(update=changes | {"data": _with_urls_of(config, was)})

    def warn_of_another_platform(self, platform: dict[str, str]) -> None:
        """Resuming is right anywhere, but exact only where the run started."""
        changes = [
            f"{key} was {self.platform.get(key)}, is now {now}"
            for key, now in platform.items()
            if self.platform.get(key) != now
        ]
        if changes:
            message = f"the result may differ from an uninterrupted run's: {'; '.join(changes)}"
            warnings.warn(message, LongtailWarning, stacklevel=2)


def _with_urls_of(config: RunConfig, stored: RunConfig) -> DataOptions:
    """Stored URLs have lost their secrets."""
    return stored.data.model_copy(update=config.data.model_dump(include={"train", "valid"}))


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
