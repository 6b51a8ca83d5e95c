"""Loads a version into a model, wholly or not at all."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from longtail.checkpoint import chain as chains
from longtail.checkpoint import writers
from longtail.checkpoint.directory import Directory
from longtail.checkpoint.manifest import BadVersionError
from longtail.checkpoint.parts import parts_of, read_table, verify
from longtail.checkpoint.report import LoadReport
from longtail.errors import CheckpointError, LongtailWarning
from longtail.files import PathLike
from longtail.table import checks, snapshot
from longtail.table.discovery import ranks_for, table_states
from longtail.table.snapshot import Header, StagedContents
from longtail.table.state import TableState, write_locked

if TYPE_CHECKING:
    from longtail.checkpoint.dense import Restoration

SPARE_BYTES = 128 << 20  # The most that a load holds twice over.
_RETRIES = 4  # How often a load starts again because a writer has overtaken it.


def load(
    path: PathLike,
    model: Any,
    optimizers: Sequence[Any] = (),
    *,
    version: int | None = None,
    strict: bool = True,
) -> LoadReport:
    """Replaces the model's rows and dense state, and the optimizers' state, with saved ones.

    A version that is refused changes nothing. Tables that already hold over 128 MiB are emptied
    once every file has passed its checksum, so that no second copy is needed; they then refuse
    all use until a load or `clear()` succeeds. With sharded tables, every rank calls it, and
    all load the same version.

    Args:
        optimizers: May be left out, as for evaluation.
        version: Exactly this one. By default the newest whole one, with a warning for each
            newer one that is not.
        strict: Whether the model must have just the saved tables and dense entries. Otherwise
            those that match are loaded. A table whose dim or buckets differ is always refused.
    """
    directory, ranks = Directory(path), ranks_for(model)

    def listing() -> tuple[int, list[int]]:
        return ranks.run_on_leader(lambda: (directory.latest(), directory.folders()))

    latest, candidates = listing()
    if version is not None:
        if checks.integer("version", version, 1) not in candidates:
            raise CheckpointError(f"{directory} has no version {version}, {_holdings(directory)}")
        return _load(directory, int(version), latest, model, optimizers, strict, [])
    refusals: list[str] = []
    retries = _RETRIES
    while candidates:
        candidate = candidates.pop()
        try:
            return _load(directory, candidate, latest, model, optimizers, strict, refusals)
        except BadVersionError as error:
            refusals.append(f"version {candidate}: {error}")
        if retries and (now := listing())[0] > latest:  # Its writer may have pruned this one.
            (latest, candidates), refusals, retries = now, [], retries - 1
    if not refusals and directory.is_one_version():
        raise CheckpointError(
            f"{directory} is one version of a checkpoint; load the directory that holds it, and "
            "choose the version with version="
        )
    if not refusals:
        raise CheckpointError(f"there is no checkpoint in {directory}; lt.save makes one")
    raise CheckpointError("\n  ".join([f"no version in {directory} is whole:", *refusals]))


def _holdings(directory: Directory) -> str:
    versions = directory.versions()
    return f"only {', '.join(map(str, versions))}" if versions else "nor any other"


def _load(
    directory: Directory,
    version: int,
    latest: int,
    model: Any,
    optimizers: Sequence[Any],
    strict: bool,
    refusals: list[str],
) -> LoadReport:
    named, ranks = table_states(model), ranks_for(model)
    with write_locked(named.values()):
        chain, report, restoration = ranks.run_on_all(
            lambda: _matched(directory, version, model, optimizers, strict)
        )
        saved = {name: one.header for name, one in chain[0].tables.items() if name in named}
        parts = {name: parts_of(chain, name, named[name].shard) for name in saved}
        staged = ranks.run_on_all(lambda: _staged(named, saved))

        def read(name: str) -> tuple[int, int]:
            read_table(directory, parts[name], staged[name])
            return staged[name].sizes()

        def verify_all() -> None:
            for name, one in staged.items():
                verify(directory, parts[name], one)

        def fill() -> None:
            found = ranks.gather_results(lambda: {name: read(name) for name in staged})
            for name, one in staged.items():
                shards = found if one.table.exchange else found[:1]
                one.check_complete([sizes[name] for sizes in shards])

        held = sum(named[name].held_bytes() for name in saved)
        if in_place := ranks.all_reduce_or(held > SPARE_BYTES):
            ranks.gather_results(verify_all)
        else:
            fill()
        if refusals:  # Before the change, since a warning may be set to raise.
            message = "\n  ".join([f"loading version {version}, the newest whole one:", *refusals])
            warnings.warn(message, LongtailWarning, stacklevel=3)
        with restoration.applied():
            if in_place:
                _refill(directory, staged.values(), fill)
            snapshot.commit(list(staged.values()))
        chains.follow({name: one.table for name, one in staged.items() if one.is_exact}, chain)
        writers.note(model, chain[0].run, max(latest, version))
    return report


def _matched(
    directory: Directory, version: int, model: Any, optimizers: Sequence[Any], strict: bool
) -> tuple[chains.Chain, LoadReport, "Restoration"]:
    """Reads all but the tables' rows, and raises unless the version fits."""
    from longtail.checkpoint import dense  # Loads torch.

    named, listed = table_states(model), dense.as_list(optimizers)
    chain = directory.chain(version)
    manifest = chain[0]
    report = LoadReport(version, manifest.extra)
    shared = [name for name in named if name in manifest.tables]
    for name in shared:
        snapshot.check_fits(named[name], manifest.tables[name].header)
    report.loaded += [f"table {name}" for name in shared]
    report.new += [f"table {name}" for name in named if name not in manifest.tables]
    report.skipped |= {f"table {n}": "not in the model" for n in manifest.tables if n not in named}
    data = directory.read(version, manifest.dense).tobytes()
    restoration = dense.Restoration(data, model, listed, report)
    if strict and report.differences():
        raise CheckpointError(
            "\n  ".join([f"{directory.where(version)} does not fit:", *report.differences()])
            + "\nPass strict=False to load the rest."
        )
    return chain, report, restoration


def _staged(
    named: Mapping[str, TableState], saved: Mapping[str, Header]
) -> dict[str, StagedContents]:
    """Makes empty contents to load into. Tables spill first, if the saved ones would not fit."""
    spillers = {name: named[name].spiller() for name in saved}
    for spiller in filter(None, set(spillers.values())):
        names = [name for name in saved if spillers[name] is spiller]
        size = sum(named[name].shard.share(saved[name].nbytes) for name in names)
        spiller.expect(size, held=sum(named[name].held_bytes() for name in names))
    return {name: StagedContents(named[name], header) for name, header in saved.items()}


def _refill(
    directory: Directory, staged: Iterable[StagedContents], fill: Callable[[], None]
) -> None:
    """Empties the tables to make room, and then has `fill` read the new contents."""
    for one in staged:
        one.make_room()
    try:
        fill()
    except Exception as error:
        kind = BadVersionError if isinstance(error, BadVersionError) else CheckpointError
        raise kind(
            f"{directory} was whole, but loading it then failed and the tables are now empty; "
            f"load again before using them: {error}"
        ) from error
