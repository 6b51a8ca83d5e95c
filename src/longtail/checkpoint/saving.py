"""Adds a version to a checkpoint directory."""

import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter

from longtail.checkpoint import chain, writers
from longtail.checkpoint.directory import Directory
from longtail.checkpoint.manifest import Manifest, Parent, SavedTable
from longtail.checkpoint.parts import merged, write_tables
from longtail.errors import CheckpointError, InvalidTypeError, InvalidValueError, LongtailError
from longtail.files import PathLike, reporting
from longtail.table import checks
from longtail.table.discovery import ranks_for, table_states, tables
from longtail.table.ranks import Ranks
from longtail.table.state import TableState, write_locked

_DENSE = "dense.safetensors"
_SAVED = TypeAdapter(dict[str, SavedTable])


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
    With sharded tables, every rank calls it: each writes its own rows, and rank 0 the rest.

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

    named, listed = table_states(model), dense.as_list(optimizers)
    groups.check_held(model, listed)
    keep = None if keep is None else checks.integer("keep", keep, 1)
    extra = _as_json(extra)
    directory, ranks = Directory(path), ranks_for(model)
    own = _own_tables(named, ranks)
    with ExitStack() as stack:

        def begin() -> tuple[str, int]:
            stack.enter_context(directory.writing())
            return directory.begin()

        run, version = ranks.run_on_leader(begin)
        with write_locked(named.values()):

            def finish(written: list[dict[str, Any]]) -> dict[str, Any]:
                shards, state = map(_SAVED.validate_python, written), dense.capture(model, listed)
                return finish_version(
                    directory, run, version, base, state, shards, extra
                ).model_dump()

            try:
                ranks.gather_results(lambda: _check(model, directory, run, version, bool(keep)))
                base = chain.choose_base(directory, run, named, ranks) if delta else chain.Base()
                written = ranks.gather_results(lambda: _write(directory, version, own, base))
                writers.note(model, run, version)  # It may get there even if this seems to fail.
                manifest = Manifest.model_validate(ranks.run_on_leader(lambda: finish(written)))
            except BaseException:
                if ranks.leads:
                    with suppress(OSError, LongtailError):  # The next save clears what is left.
                        directory.remove(version)
                raise
            chain.follow(named, (manifest, *base.chain))
        whole = not keep or ranks.run_on_leader(
            lambda: directory.prune({*directory.versions()[-keep:], version}, version)
        )
    if not whole and base.chain:  # A delta on damaged files would never load.
        return save(path, model, optimizers, keep=keep, extra=extra)
    return version


def finish_version(
    directory: Directory,
    run: str,
    version: int,
    base: chain.Base,
    dense: bytes,
    shards: Iterable[Mapping[str, SavedTable]],
    extra: Any,
) -> Manifest:
    """Adds the dense state and then the manifest, once every shard has written its tables."""
    manifest = Manifest(
        run=run,
        version=version,
        id=uuid.uuid4().hex,
        parent=Parent.of(base.chain[0]) if base.chain else None,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        dense=directory.write(version, _DENSE, dense),
        tables=merged(list(shards)),
        extra=extra,
    )
    directory.finish(manifest)
    return manifest


def _own_tables(named: dict[str, TableState], ranks: Ranks) -> dict[str, TableState]:
    """Picks the tables that this rank writes: sharded ones first, so all number them alike."""
    for table in named.values():
        if ranks.size > 1 and table.trainable and not table.exchange:
            raise InvalidValueError(
                f"{table} has other rows on each rank, and a checkpoint holds one set; freeze or "
                "shard it, or save it to a directory for each rank, apart from the rest"
            )
    sharded = {name: table for name, table in named.items() if table.exchange}
    return sharded | named if ranks.leads else sharded


def _check(model: Any, directory: Directory, run: str, version: int, prunes: bool) -> None:
    if directory.run() != run:
        raise CheckpointError(
            f"{directory} is not the same directory for every rank; use a shared file system or a "
            "URL"
        )
    writers.check(model, directory, run, version - 1, prunes=prunes)
    for table in tables(model).values():
        table.contains([])  # Names a table that is closed, emptied or has failed.


def _write(
    directory: Directory, version: int, own: dict[str, TableState], base: chain.Base
) -> dict[str, Any]:
    with reporting("write to", f"the checkpoint directory {directory}"):
        saved = write_tables(directory, version, own, base.consumers)
    return {name: table.model_dump() for name, table in saved.items()}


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
