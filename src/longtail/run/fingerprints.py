"""Tells whether a run's data is still what it started with."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from longtail import files
from longtail.config.run import ResolvedConfig, RunConfig
from longtail.data.cells import plain
from longtail.data.context.spec import SideTable
from longtail.data.source import Source
from longtail.errors import InvalidValueError
from longtail.settings import Settings
from longtail.urls import is_redacted, redacted_names

MOST_BYTES_TO_HASH = 4 << 30  # Hashing more would hold up the first step for minutes.
_PROBE_BYTES = 256 << 10
_BLOCK_BYTES = 16 << 20  # Each may wait for the interpreter's lock.


class Frames(NamedTuple):
    """Data and side tables in memory: Arrow tables, or pandas or Polars frames."""

    train: Sequence[Any] = ()
    valid: Sequence[Any] = ()
    join: Sequence[Any] = ()

    def replacing_files_of(self, config: RunConfig) -> RunConfig:
        """Returns the config without the files that these frames stand in for."""
        if config.is_online and (self.train or self.valid):
            raise InvalidValueError("online training reads a folder or Kafka, not a frame")
        if not self.train and not config.data.train:
            raise InvalidValueError("no training data was given; name at least one file")
        replaced = {name: () for name in ("train", "valid") if getattr(self, name)}
        return config.model_copy(update={"data": config.data.model_copy(update=replaced)})


class Fingerprint(Settings):
    """The size and hash of a file or frame. While its `stamp` (inode, times) holds, it is not read.

    Attributes:
        probed: whether `sha256` is only of its start, middle and end.
    """

    size: int
    sha256: str
    stamp: str = ""
    probed: bool = False


def of_files(config: RunConfig) -> dict[str, Fingerprint]:
    """Fingerprints all the data files of a run that is not online, by path."""
    sizes = {path: files.status(path)[0] for path in _paths(config)}
    large = sum(sizes.values()) > MOST_BYTES_TO_HASH
    return {path: _of_file(path, probed=large or "://" in path) for path in sizes}


def changes(
    config: ResolvedConfig, frames: Frames, before: Mapping[str, Fingerprint]
) -> Iterator[str]:
    """Yields a line for each file or frame that is gone, is new or has other bytes."""
    now = dict(of_frames(config, frames))
    paths = redacted_names(_paths(config)) if any(map(is_redacted, before)) else {}
    for name, was in before.items():
        if change := _change(paths.get(name, name), was, now.get(name)):
            yield f"{name}: {change}"
            if change == "is gone":
                return  # Listing the others might fail.
    for name, path in (redacted_names(_paths(config)) | {name: name for name in now}).items():
        if name not in before and files.bare(path) not in before:
            yield f"{name}: is new"


def _paths(config: RunConfig) -> list[str]:
    data = config.data
    sources = [data.open(paths) for paths in (data.train, data.valid) if paths]
    sources += [
        Source(one.path, one.reading) for one in data.join if one.path and _is_read(config, one)
    ]
    return list(dict.fromkeys(str(path) for source in sources for path in source.files))


def _is_read(config: RunConfig, table: SideTable) -> bool:
    """Whether a side table is read. A warm start has a copy of one that is gone."""
    return not (config.warm_start and table.is_gone)


def _change(name: str, was: Fingerprint, frame: Fingerprint | None) -> str | None:
    if frame:
        return None if frame == was else "has other contents"
    if is_redacted(name):  # None of the config's URLs stands for it.
        return "is gone"
    try:
        size, stamp = files.status(name)
    except (FileNotFoundError, NotADirectoryError):
        return "is gone"
    if size != was.size:
        return f"had {was.size:,} bytes, has now {size:,}"
    if (not stamp or stamp != was.stamp) and _of_file(name, was.probed).sha256 != was.sha256:
        return "has other contents"
    return None


def _of_file(path: str, probed: bool) -> Fingerprint:
    (size, stamp), digest = files.status(path), hashlib.sha256()
    with files.opened(path) as file:
        if probed:
            for start in (0, size // 2, max(size - _PROBE_BYTES, 0)):
                file.seek(start)
                digest.update(file.read(_PROBE_BYTES))
        while not probed and (block := file.read(_BLOCK_BYTES)):
            digest.update(block)
    return Fingerprint(size=size, sha256=digest.hexdigest(), stamp=stamp, probed=probed)


def of_frames(config: ResolvedConfig, frames: Frames) -> Iterator[tuple[str, Fingerprint]]:
    """Fingerprints each frame, by the columns that the resolved config reads."""
    read = list(dict.fromkeys(config.completion.columns + config.data.targets.columns))
    roles = {"training": frames.train, "validation": frames.valid}
    roles |= {f"joined #{number}": [frame] for number, frame in enumerate(frames.join, 1)}
    for role, given in roles.items():
        if not given:
            continue
        source, digest, rows = config.data.open(given), hashlib.sha256(), 0
        columns = source.columns if role.startswith("joined") else read
        for chunk in source.chunks(columns):
            for cells in chunk.cells.columns:
                digest.update(_contents(cells))
            rows += len(chunk)
        yield f"the {role} frame", Fingerprint(size=rows, sha256=digest.hexdigest())


def _contents(cells: pa.Array) -> pa.Buffer:
    """Serializes a column's values."""
    # Arrow would give only a categorical's codes, and with a slice some of its surroundings.
    values = plain(cells) if "dictionary<" in str(cells.type) else cells
    return pa.record_batch([pa.concat_arrays([values])], ["x"]).serialize()
