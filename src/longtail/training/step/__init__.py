"""The backends, which hold a model and take its steps: in this process, or sharded over ranks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from longtail.checkpoint import LoadReport
from longtail.data.batch import Batch
from longtail.models.recommender import Recommender
from longtail.table.info import Stats
from longtail.table.ranks import Ranks
from longtail.training.logs.stopwatch import Stopwatch


class Backend(Protocol):
    """Where a model in training lives. It keeps its tables within their memory budget itself.

    `LocalBackend` and `ShardedBackend` have a `step` too. On `ServerBackend`, workers take them.
    """

    model: Recommender
    ranks: Ranks
    stopwatch: Stopwatch

    def settle(self) -> None:
        """Gives the network the average of its last steps' weights."""

    def prepare_repeat(self, steps: int, rate: float) -> None:
        """Unlearns what must not meet the same rows again: see `repeating.py`."""

    def save(self, path: str, others: Sequence[Any], extra: Any) -> int:
        """Adds a checkpoint, with the state dicts of `others`, and returns its version."""

    def load(self, path: str, others: Sequence[Any], version: int | None) -> LoadReport:
        """Loads the newest checkpoint, or of a given `version` only the model and optimizers."""

    def ready_to_score(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields each batch once `model` has the rows that it reads."""

    def table_stats(self) -> dict[str, Stats]:
        """Returns each table's counts, over all its shards."""

    def announce_spilling(self) -> None:
        """Warns once if tables in another process have run out of memory."""
