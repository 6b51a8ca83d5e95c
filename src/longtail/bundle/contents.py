"""What `longtail inspect` tells of a bundle's tables, and of one id in them."""

import collections
from collections.abc import Iterator

import numpy as np

from longtail.bundle.directory import existing
from longtail.bundle.layout import Vectors
from longtail.bundle.rows import Rows, decode
from longtail.errors import InvalidValueError
from longtail.files import PathLike
from longtail.table.keys import keys
from longtail.wording import suggest

HEADINGS = ("table", "dim", "dtype", "rows", "bytes")


class Contents:
    """The tables of a bundle's live version: all, or those of one name or feature."""

    def __init__(self, path: PathLike, name: str | None) -> None:
        self._bundle, pinned = existing(path)
        version = self._bundle.checked(pinned or max(self._bundle.manifests(), default=1))
        self._chain = [self._bundle.manifest(version)]
        while parent := self._chain[0].parent:
            self._chain.insert(0, self._bundle.manifest(parent.version))
        self._layout = layout = self._bundle.layout(self._chain[0])
        tensors = (one for network in layout.networks for one in network.tensors.values())
        lookups = [each for one in tensors if isinstance(one, Vectors) for each in one.lookups]
        self._sources = [(each.feature, source) for each in lookups for source in each.sources]
        names = [shape.name for shape in layout.tables]
        self._tables = [n for n, own in enumerate(names) if name in (None, own)] or sorted(
            {source.table for feature, source in self._sources if feature == name}
        )
        if name is not None and not self._tables:
            raise InvalidValueError(f"the bundle has no table {name!r}; {suggest(name, names)}")

    def summaries(self) -> Iterator[list[str]]:
        """Yields a cell for each of `HEADINGS`, table by table."""
        changes = collections.defaultdict(list)
        for table, changed, data in self._rows():
            changes[table].append((changed.copy(), np.full(len(changed), data is not None)))
        for table in self._tables:
            shape, rows = self._layout.tables[table], 0
            if changes[table]:
                changed, kept = map(np.concatenate, zip(*changes[table], strict=True))
                rows = int(kept[::-1][np.unique(changed[::-1], return_index=True)[1]].sum())
            size = rows * (shape.row_bytes + 8)
            yield [shape.name, str(shape.dim), shape.encoding, f"{rows:,}", f"{size:,}"]

    def about_key(self, raw: str) -> Iterator[dict[str, str]]:
        """Describes the id `raw` in each table, as labelled facts."""
        key, shapes = int(keys([raw])[0]), self._layout.tables
        shared = {one.table for _, one in self._sources if one.modulus or one.divisor > 1}
        if opaque := (shared | {*self._layout.record_tables}).intersection(self._tables):
            raise InvalidValueError(
                f"{shapes[min(opaque)].name!r} has no vector for each id; inspect the run instead"
            )
        vectors = dict.fromkeys(self._tables, "none")
        for table, changed, data in self._rows():
            for at in np.flatnonzero(changed == key):
                found = ["none"] if data is None else decode(shapes[table], data[at : at + 1])[0]
                vectors[table] = " ".join(map(str, found))
        shown = str(key) if raw == str(key) else f"{key} (from {raw!r})"
        for table, vector in vectors.items():
            yield {"table": shapes[table].name, "key": shown, "vector": vector}

    def _rows(self) -> Iterator[Rows]:
        for manifest in self._chain:
            parts = self._bundle.rows(manifest.version, manifest.rows, self._layout.tables)
            yield from (rows for rows in parts if rows.table in self._tables)
