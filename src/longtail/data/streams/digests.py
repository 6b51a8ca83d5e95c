"""Hashes of the rows that followed files have given, by which a copy of one is known.

Rows are hashed as the model gets them, so neither compression nor format changes a hash.
"""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail.data.batch import BY_ROW
from longtail.data.chunk import Chunk
from longtail.data.features import Checked
from longtail.urls import redacted

Hashes = NDArray[np.uint64]

MOST_GONE = 1024
FEWEST_ROWS = 32  # Fewer could be the same by chance.

_RECENT_FILES, _RECENT_BYTES = 16, 32 << 20
_PROBED_ROWS = np.unique((2 ** np.arange(0, 60, 0.25)).astype(np.int64))
_COMPRESSION = re.compile(r"\.(gz|zstd?|bz2|xz|lz4|zip)$")
_FORMAT = re.compile(r"\.(csv|tsv|txt|log|(nd)?jsonl?|parquet|pq|arrows?|feather|ipc)$")


@dataclasses.dataclass(eq=False)
class RowDigest:
    """Hashes of the first `rows` rows of a file. Checkpoints store the fields in this order.

    Attributes:
        origin, path: the name under which they were read, and the file's latest name.
        total: a hash of them all, in their order.
        probes: a short hash of the rows up to each of `_PROBED_ROWS`, in hexadecimal.
        first, varied: the first row's hash, and how many rows have another.
        just_left: whether the file has just gone from a store that cannot tell of a rename.
    """

    origin: str
    path: str
    rows: int = 0
    total: int = 0
    probes: str = ""
    first: int = 0
    varied: int = 0
    just_left: bool = False

    def stored(self) -> tuple[Any, ...]:
        """Its fields, without the secrets of a URL."""
        return (redacted(self.origin), redacted(self.path), *dataclasses.astuple(self)[2:])

    def add(self, hashes: Hashes) -> None:
        if not len(hashes):
            return
        start, self.rows = self.rows, self.rows + len(hashes)
        self.first = self.first if start else int(hashes[0])
        self.varied += int(np.count_nonzero(hashes != np.uint64(self.first)))
        places = _mixed(np.arange(start, self.rows, dtype=np.uint64))
        totals = _mixed(hashes + places).cumsum() + np.uint64(self.total)
        due = _PROBED_ROWS[slice(*_PROBED_ROWS.searchsorted([start, self.rows], "right"))]
        self.probes += totals[due - start - 1].astype(">u2").tobytes().hex()
        self.total = int(totals[-1])

    def may_prefix(self, other: "RowDigest") -> bool:
        """Whether these rows are the first of `other`'s, as far as the hashes tell."""
        if self.rows == other.rows:
            return self.total == other.total
        return self.rows < other.rows and other.probes.startswith(self.probes)

    def proves_copy(self, path: str) -> bool:
        """Whether a file at `path` with these rows is a copy. For a few rows, its name decides."""
        if self.varied >= FEWEST_ROWS or (self.just_left and path != self.path):
            return True
        return _is_named_after(path, self.origin) or _is_named_after(path, self.path)


class Digests:
    """The digests of a folder's files, and of the last `MOST_GONE` files that were there."""

    def __init__(self, encode: Callable[[Chunk], Checked]) -> None:
        self._encode = encode
        self._by_first: defaultdict[int, dict[RowDigest, None]] = defaultdict(dict)
        self.gone: dict[RowDigest, None] = {}  # The latest last.
        self._recent: dict[RowDigest, bytearray] = {}  # Each file's last rows, as `short_hashes`.

    def hashes(self, chunk: Chunk) -> Hashes:
        """Hash each row as it is encoded. A row that cannot be read has 0."""
        hashes = np.zeros(len(chunk), np.uint64)
        if len(chunk) and len(batch := (encoded := self._encode(chunk)).batch):
            keys = _mixed(batch.keys.view(np.uint64))
            if batch.weights is not None:
                keys = _mixed(keys + batch.weights.view(np.uint32))
            bags = np.diff(np.append(np.uint64(0), keys.cumsum())[batch.offsets])
            parts = [bags.reshape(-1, len(batch))]
            for _, values in batch.fields(BY_ROW):
                parts.append(np.atleast_2d(values.T).view(f"u{values.itemsize}"))
            cells = np.concatenate(parts, dtype=np.uint64)
            factors = _mixed(np.arange(len(cells), dtype=np.uint64)) | np.uint64(1)
            hashes[slice(None) if encoded.kept is None else encoded.kept] = factors @ cells
        return hashes

    def extending(self, digest: RowDigest) -> list[RowDigest]:
        """Find the digests whose rows may begin with this one's, the longest first."""
        found = (each for each in self._by_first.get(digest.first, ()) if digest.may_prefix(each))
        return sorted((t for t in found if t.proves_copy(digest.path)), key=lambda t: -t.rows)

    def remember(self, digest: RowDigest, rows: bytes) -> None:
        """Keep the `short_hashes` of a file's latest rows, in memory only."""
        own = self._recent[digest] = self._recent.pop(digest, bytearray())
        own += rows
        del own[:-_RECENT_BYTES]
        while (
            len(self._recent) > _RECENT_FILES
            or sum(map(len, self._recent.values())) > _RECENT_BYTES
        ):
            del self._recent[next(iter(self._recent))]

    def remembers(self, rows: bytes) -> bool:
        return any(rows in each for each in self._recent.values())

    def ending_from(self, rows: bytes) -> bytes:
        """The longest end of a recent file that starts with these rows and has them only once."""
        if len(np.unique(np.frombuffer(rows, np.uint32))) < FEWEST_ROWS:
            return b""
        ends = (each[each.find(rows) :] for each in self._recent.values() if each.count(rows) == 1)
        return bytes(max(ends, key=len, default=b""))

    def keep(self, digest: RowDigest) -> None:
        if digest.rows:
            self._by_first[digest.first][digest] = None

    def retire(self, digest: RowDigest | None) -> None:
        """Keep the digest of a file that has gone."""
        if digest and digest.rows:
            self.gone[digest] = None

    def drop(self, digest: RowDigest) -> None:
        self.gone.pop(digest, None)
        self._by_first[digest.first].pop(digest, None)
        if not self._by_first[digest.first]:
            del self._by_first[digest.first]

    def prune(self) -> None:
        """Forget the oldest files that have gone, once every file that came has been looked at."""
        for digest in list(self.gone)[:-MOST_GONE]:
            self.drop(digest)
        for digest in self.gone:
            digest.just_left = False

    def reset(self, gone: Iterable[RowDigest]) -> None:
        self._by_first.clear()
        self._recent.clear()
        self.gone = dict.fromkeys(gone)
        for digest in self.gone:
            self.keep(digest)


def short_hashes(hashes: Hashes) -> bytes:
    """Four bytes for each row, in which a stretch of rows can be searched for."""
    return (hashes >> np.uint64(32)).astype(np.uint32).tobytes()


def _is_named_after(path: str, other: str) -> bool:
    """Whether a name derives from another, as `a.csv.gz`, `a.csv.1` and `a.parquet` do."""
    (name, stem), (other_name, other_stem) = _bare(path), _bare(other)
    longer = name.startswith(other_name) and name[len(other_name) :][:1] in (".", "-")
    return path != other and (longer or stem == other_stem)


@functools.lru_cache(1 << 14)
def _bare(path: str) -> tuple[str, str]:
    return (name := _COMPRESSION.sub("", path)), _FORMAT.sub("", name)


def _mixed(values: Hashes) -> Hashes:
    """Scramble 64-bit values. Checkpoints hold the results, so this must never change."""
    mixed = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(32)
    mixed *= np.uint64(0xD6E8FEB86659FD93)
    mixed ^= mixed >> np.uint64(32)
    return mixed
