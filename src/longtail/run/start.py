"""Records how a run started, which a resumed run is checked against."""

import hashlib
import json
import warnings
from typing import Literal

from pydantic import field_validator

from longtail.config.resume import with_urls_of
from longtail.config.run import ResolvedConfig, RunConfig
from longtail.errors import LongtailWarning
from longtail.run import fingerprints
from longtail.run.fingerprints import Fingerprint, Frames
from longtail.settings import Settings
from longtail.urls import redacted_names


class Split(Settings):
    """Which rows a run trains on and holds out. It is decided at the start, and kept on resuming.

    Attributes:
        share, since: as a `Holdout` has them.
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
    config: ResolvedConfig
    source: ResolvedConfig | None
    files: dict[str, Fingerprint]
    platform: dict[str, str]
    split: Split = Split()

    @field_validator("files")
    @classmethod
    def _redact(cls, files: dict[str, Fingerprint]) -> dict[str, Fingerprint]:
        return {name: files[path] for name, path in redacted_names(files).items()}

    def digest(self) -> str:
        """Makes a short name for the run, which is the same each time that it resumes."""
        facts = json.dumps(self.model_dump(mode="json"), sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    def changed_data(self, config: RunConfig, frames: Frames) -> list[str]:
        """Lists the files and frames that have changed since the run started, a line each."""
        return list(fingerprints.changes(with_urls_of(config, self.config), frames, self.files))

    def warn_of_another_platform(self, platform: dict[str, str]) -> None:
        """Warns if the platform has changed, since resuming there is right but not exact."""
        changes = [
            f"{key} was {self.platform.get(key)}, is now {now}"
            for key, now in platform.items()
            if self.platform.get(key) != now
        ]
        if changes:
            message = f"the result may differ from an uninterrupted run's: {'; '.join(changes)}"
            warnings.warn(message, LongtailWarning, stacklevel=2)
