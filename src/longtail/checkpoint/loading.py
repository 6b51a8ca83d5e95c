"""Loads a version into a model, wholly or not at all."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from longtail.checkpoint import chain as chains
from longtail.checkpoint.directory import Directory
from longtail.checkpoint.manifest import BadVersionError
from longtail.checkpoint.parts import Part, parts_of, read_table, verify
from longtail.checkpoint.report import LoadReport
from longtail.errors import CheckpointError, LongtailWarning
from longtail.files import PathLike
from longtail.table import checks, snapshot
from longtail.table.discovery import tables
from longtail.table.locks import holding

SPARE_BYTES = 128 << 20  # The most that a load holds twice over.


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
    once every file has passed its checksum, so that no second copy is needed; they read as zeros
    until the load ends, and stay empty if the disk fails in between.

    Args:
        optimizers: May be left out, as for evaluation.
        version: Exactly this one. By default the newest whole one, with a warning for each
            newer one that is not.
        strict: Whether the model must have just the saved tables and dense entries. Otherwise
            those that match are loaded. A table whose dim differs is always refused.
    """
    directory = Directory(path)
    if version is not None:
        if checks.integer("version", version, 1) not in directory.folders():
            raise CheckpointError(f"{directory} has no version {version}, {_holdings(directory)}")
        return _load(directory, int(version), model, optimizers, strict, [])
    refusals: list[str] = []
    for candidate in reversed(directory.folders()):
        try:
            return _load(directory, candidate, model, optimizers, strict, refusals)
        except BadVersionError as error:
            refusals.append(f"version {candidate}: {error}")
    if not refusals:
        raise CheckpointError(f"there is no checkpoint in {directory}; lt.save makes one")
    raise CheckpointError("\n  ".join([f"no version in {directory} is whole:", *refusals]))


def _holdings(directory: Directory) -> str:
    versions = directory.versions()
    return f"only {', '.join(map(str, versions))}" if versions else "nor any other"


def _load(
    directory: Directory,
    version: int,
    model: Any,
    optimizers: Sequence[Any],
    strict: bool,
    refusals: list[str],
) -> LoadReport:
    from longtail.checkpoint import dense  # Loads torch.

    named, listed = tables(model), dense.as_list(optimizers)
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
    parts = {name: parts_of(chain, name) for name in shared}
    with holding(table._write_lock for table in named.values()):
        staged = {n: snapshot.Staged(named[n], manifest.tables[n].header) for n in shared}
        in_place = sum(named[name].stats().bytes for name in shared) > SPARE_BYTES
        if in_place:
            verify(directory, [part for name in shared for part in parts[name]])
        else:
            _fill(directory, parts, staged)
        if refusals:  # Before the change, since a warning may be set to raise.
            message = "\n  ".join([f"loading version {version}, the newest whole one:", *refusals])
            warnings.warn(message, LongtailWarning, stacklevel=3)
        with restoration.applied():
            if in_place:
                _refill(directory, parts, staged)
            snapshot.commit(list(staged.values()))
        chains.follow({name: one.table for name, one in staged.items() if one.is_exact}, chain)
    return report


def _fill(
    directory: Directory, parts: Mapping[str, list[Part]], staged: Mapping[str, snapshot.Staged]
) -> None:
    for name, one in staged.items():
        read_table(directory, parts[name], one)


def _refill(
    directory: Directory, parts: Mapping[str, list[Part]], staged: Mapping[str, snapshot.Staged]
) -> None:
    for one in staged.values():
        one.table.clear()
    try:
        _fill(directory, parts, staged)
    except Exception as error:
        raise CheckpointError(
            f"{directory} was whole, but loading it then failed and the tables are now empty; "
            f"load again before using them: {error}"
        ) from error
