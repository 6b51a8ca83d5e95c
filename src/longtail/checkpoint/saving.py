"""Adds a version to a checkpoint directory."""

import json
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from longtail.checkpoint import chain, writers
from longtail.checkpoint.directory import Directory
from longtail.checkpoint.manifest import Manifest, Parent
from longtail.checkpoint.parts import write_tables
from longtail.errors import InvalidTypeError, LongtailError
from longtail.files import PathLike
from longtail.table import checks
from longtail.table.discovery import tables
from longtail.table.locks import holding

_DENSE = "dense.safetensors"


def save(
    path: PathLike,
    model: Any,
    optimizers: Sequence[Any] = (),
    *,
    delta: bool = False,
    keep: int | None = None,
    extra: Any = None,
) -> int:
    """Adds a version to the directory at `path`, which may be a URL, and returns its number.

    All tables are saved at one step boundary: another thread's `step()` waits, and lookups go
    on. A pending gradient is not saved. If the save fails, the earlier versions are untouched.

    Args:
        optimizers: Dense and sparse optimizers, and any schedulers.
        delta: Write only what has changed since this model was last saved to, or loaded from,
            this directory. It is written whole if it never was, or if the chain has grown long.
        keep: Afterwards, delete all but the last this many versions and those that they need.
            If the directory has versions, the model must have saved to it or loaded from it.
        extra: Anything that JSON can hold, such as a position in the data. Its keys must be
            text and its numbers finite.
    """
    from longtail.checkpoint import dense, groups  # Loads torch.

    named, listed = tables(model), dense.as_list(optimizers)
    groups.check_held(model, listed)
    keep = None if keep is None else checks.integer("keep", keep, 1)
    extra = _as_json(extra)
    directory = Directory(path)
    with directory.writing():
        run, version = directory.begin()
        with holding(table._write_lock for table in named.values()):
            try:
                writers.check(model, directory, run, version - 1, prunes=bool(keep))
                for table in named.values():
                    table.contains([])  # Names a table that is closed, emptied or has failed.
                base = chain.choose_base(directory, run, named) if delta else chain.Base()
                manifest = Manifest(
                    run=run,
                    version=version,
                    id=uuid.uuid4().hex,
                    parent=Parent.of(base.chain[0]) if base.chain else None,
                    created=datetime.now(UTC).isoformat(timespec="seconds"),
                    dense=directory.write(version, _DENSE, dense.capture(model, listed)),
                    tables=write_tables(directory, version, named, base.consumers),
                    extra=extra,
                )
                writers.note(model, run, version)  # It may get there even if this seems to fail.
                directory.finish(manifest)
            except BaseException:
                with suppress(OSError, LongtailError):  # The next save clears away what is left.
                    directory.remove(version)
                raise
            chain.follow(named, (manifest, *base.chain))
        whole = not keep or directory.prune({*directory.versions()[-keep:], version}, version)
    if not whole and base.chain:  # A delta on damaged files would never load.
        return save(path, model, optimizers, keep=keep, extra=extra)
    return version


def _as_json(extra: Any) -> Any:
    try:
        text = json.dumps(extra, allow_nan=False)
        _check_keys(extra)
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(f"extra must be something that JSON can hold: {error}") from None
    return json.loads(text)


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} would come back as text; use str(key)")
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        _check_keys(item)
