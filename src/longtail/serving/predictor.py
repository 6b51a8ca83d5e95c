"""A bundle's scores, in this process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from longtail.files import PathLike
from longtail.serving.columns import as_columns
from longtail.serving.follower import Follower
from longtail.serving.retrieval.retriever import Recommendations
from longtail.serving.stores.tiers import Storage
from longtail.serving.version import Version
from longtail.table import checks


class Predictor:
    """Scores rows with a bundle. It needs no torch, and any number of threads may share it.

    Args:
        bundle: A folder or URL that `longtail export`, `lt.export` or `--publish` wrote.
        version: Exactly this one. By default the newest whole one, with a warning for each newer
            one that is not.
        storage: Tiers from `lt.storage` that hold the rows. By default all are in memory.
        threads: How many threads the dense network may use for one call.
    """

    def __init__(
        self,
        bundle: PathLike,
        *,
        version: int | None = None,
        storage: Storage = None,
        threads: int = 1,
    ) -> None:
        threads = checks.integer("threads", threads, 1, 1024)
        self._follower = Follower(bundle, version=version, storage=storage, threads=threads)

    @property
    def version(self) -> int:
        return self._follower.current.number

    @property
    def columns(self) -> list[str]:
        """The raw columns that rows need. Those that the model can look up are not among them."""
        return list(self._follower.current.routes.required.columns)

    @property
    def outputs(self) -> list[str]:
        """All that `predict` can give."""
        return list(self._follower.current.layout.outputs)

    def predict(
        self, rows: Any, outputs: str | Sequence[str] = ()
    ) -> dict[str, NDArray[np.float32]]:
        """By output, a score or a vector for each row.

        Args:
            rows: A list of dicts, an Arrow table, a data frame, or a dict of columns. In that
                dict a lone value, or a column of length 1, is shared by all rows and read once.
                None is a missing value. Columns that the model does not read are ignored.
            outputs: By default, the labels. Only the columns that these need must be given.
        """
        version = self._follower.pin()  # `_pinned` would add a twentieth to a row's time.
        try:
            columns = as_columns(rows, version.routes.columns)
            return version.score(columns, [outputs] if isinstance(outputs, str) else outputs)
        finally:
            self._follower.unpin(version)

    def recommend(self, user: Any = None, **options: Any) -> Recommendations:
        """Finds a next-item model's best `items` for a user, with their `scores`.

        Args:
            options: `history`, `k`, `exclude`, `candidates`, `where` and `include_seen`, as
                `POST /recommend` takes them.
        """
        with self._pinned() as version:
            return version.retriever.recommend(user, **options)

    def similar(self, item: Any, *, k: int = 10) -> Recommendations:
        """Finds the `items` that are most like this one, with their cosines as `scores`."""
        with self._pinned() as version:
            return version.retriever.similar(item, k=k)

    @contextmanager
    def _pinned(self) -> Iterator[Version]:
        version = self._follower.pin()
        try:
            yield version
        finally:
            self._follower.unpin(version)

    def refresh(self) -> bool:
        """Moves to the bundle's newest whole version, and tells whether that is another one.

        Calls that are under way end on the version that they began with.
        """
        return self._follower.refresh()

    def close(self) -> None:
        """Frees the rows now."""
        self._follower.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
