"""Keeps a bundle up with a model that is in training."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import pyarrow as pa

from longtail.bundle.directory import Origin
from longtail.bundle.writer import SupersededError
from longtail.config.run import ResolvedConfig
from longtail.data.chunk import Chunk
from longtail.errors import LongtailWarning
from longtail.exporting.shards import led
from longtail.exporting.zoo import exporter_for, numbered_tables
from longtail.files import PathLike
from longtail.models.recommender import Recommender
from longtail.outages import wait_out
from longtail.table.discovery import ranks_for
from longtail.table.table import Table

_PROBED = (512, 7)  # Rows, and the longest list.


class Publisher:
    """Publishes a model to a bundle. It traces the network at once, but writes only in `publish`.

    Attributes:
        waits: whether an outage of the bundle's store is waited out.
        last: on the leader, the id of the last version that it published.
    """

    def __init__(
        self,
        bundle: PathLike,
        config: ResolvedConfig,
        model: Recommender,
        quantize: str | None = None,
        records: Sequence[Table] = (),
    ) -> None:
        self._ranks, self._stopped = ranks_for(model), False
        self.waits = False
        self.last: str | None = None
        self._exporter = self._ranks.run_on_all(
            lambda: (
                exporter_for(config, model, bundle, quantize, None, records, config.publish.dense)
                if self._ranks.leads
                else None
            )
        )
        self._tables = self._exporter.tables if self._exporter else numbered_tables(config, model)

    def may_publish(self) -> bool:
        """Whether this run may still publish: not once another has, or they would take turns.

        Raises:
            RolledBackError: until the rollback is released.
        """
        self._unless_superseded(self._check_turn)
        return not self._stopped

    def publish(self, origin: Origin | None = None) -> int | None:
        """Adds a version, a delta where it can, and returns its number. Call it between steps.

        If it raises, the bundle is unharmed and the next call includes what this one would have.
        """
        return self._unless_superseded(lambda: self._write(origin or Origin(by="train")))

    def probe(self) -> Chunk:
        """Makes up raw rows with ids that the model knows. Only the leader can."""
        assert self._exporter
        return Chunk(pa.record_batch(dict(self._exporter.probe(*_PROBED))))

    def close(self) -> None:
        self._stopped = True
        self._tables.forget()

    def _unless_superseded(self, work: Callable[[], int | None]) -> int | None:
        if self._stopped:
            return None
        try:
            return led(self._ranks, self._tables, partial(wait_out, work) if self.waits else work)
        except SupersededError as error:
            self.close()
            warnings.warn(f"{error}, so this one has stopped publishing", LongtailWarning, 2)
            return None

    def _check_turn(self) -> None:
        assert self._exporter
        self._exporter.writer.check_turn()

    def _write(self, origin: Origin) -> int:
        assert self._exporter
        manifest = self._exporter.write(origin, follow=True)
        self.last = manifest.id
        return manifest.version

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
