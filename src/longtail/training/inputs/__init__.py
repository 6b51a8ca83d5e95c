"""A run's data: files that are passed over in epochs, or a feed that has no end."""

from collections.abc import Iterable
from typing import Protocol, Self

from longtail.config.run import ResolvedConfig, RunConfig
from longtail.data.batch import Batch
from longtail.data.census import Sketch
from longtail.data.context.store import ContextStore
from longtail.data.inference.infer import Inference
from longtail.run.fingerprints import Fingerprint
from longtail.run.folder import RunFolder
from longtail.run.start import RunStart, Split
from longtail.training.launcher import Launch


class TrainingData(Protocol):
    """What the trainer needs of a run's data, be it files or a feed.

    Attributes:
        config: the given one, resolved against the data.
        found: for a new run, what was inferred.
        files: for a new run, what resuming will check the data against.
        store: the side tables and histories. Online, only the leader's has any.
    """

    config: ResolvedConfig
    found: Inference | None
    files: dict[str, Fingerprint]
    split: Split

    @property
    def store(self) -> ContextStore: ...

    @classmethod
    def start(cls, config: RunConfig, source: ResolvedConfig | None, launch: Launch) -> Self:
        """Opens a new run's data. `source` is the config of the run that it warm-starts from."""

    @classmethod
    def resume(cls, config: RunConfig, start: RunStart, launch: Launch) -> Self:
        """Opens a resumed run's data, as the run first read it."""

    def describe_validation(self) -> str | None:
        """Says which rows the run validates on, if any are set aside for that."""

    def met_again(self) -> Iterable[Batch] | None:
        """Returns a new run's training rows, if its warm start may have learned many of them.

        None stands for those of a feed, which cannot be listed.
        """

    def sketches(self) -> dict[str, Sketch]:
        """Returns the samples of row hashes that the run's folder keeps."""

    def save_context(self, folder: RunFolder) -> None:
        """Saves the side tables and histories of a new run, if no later checkpoint will."""
