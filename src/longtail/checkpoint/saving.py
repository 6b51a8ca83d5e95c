"""Adds a version to a checkpoint directory."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from longtail.checkpoint.directory import Directory
from longtail.checkpoint.files import PathLike
from longtail.checkpoint.manifest import Manifest
from longtail.checkpoint.parts import write_table
from longtail.errors import InvalidTypeError
from longtail.table.discovery import tables
from longtail.table.locks import holding


def save(path: PathLike, model: Any, optimizers: Sequence[Any] = (), *, extra: Any = None) -> int:
    """Adds a version to the directory at `path`, and returns its number.

    All tables are saved at one step boundary: another thread's `step()` waits, and lookups go
    on. A pending gradient is not saved. If the save fails, the earlier versions are untouched.

    Args:
        optimizers: Dense and sparse optimizers, and any schedulers.
        extra: Anything that JSON can hold, such as a position in the data.
    """
    from longtail.checkpoint import dense  # Loads torch.

    named, listed = tables(model), dense.as_list(optimizers)
    try:
        extra = json.loads(json.dumps(extra))
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(f"extra must be something that JSON can hold: {error}") from None
    directory = Directory(path)
    with directory.writing():
        run, version = directory.begin()
        try:
            with holding(table._write_lock for table in named.values()):
                dense_state = dense.capture(model, listed)
                saved = {
                    name: write_table(directory, version, number, table)
                    for number, (name, table) in enumerate(named.items())
                }
            manifest = Manifest(
                run=run,
                version=version,
                created=datetime.now(UTC).isoformat(timespec="seconds"),
                tables=saved,
                dense=directory.write(version, "dense.safetensors", dense_state),
                extra=extra,
            )
            directory.finish(manifest)
        except BaseException:
            with suppress(OSError):  # The next save clears away what is left.
                directory.remove(version)
            raise
    return version
