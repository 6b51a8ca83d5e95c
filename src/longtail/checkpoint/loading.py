"""Loads a version into a model, wholly or not at all."""

import warnings
from collections.abc import Sequence
from typing import Any

from longtail.checkpoint.directory import Directory
from longtail.checkpoint.files import PathLike
from longtail.checkpoint.manifest import BadVersionError
from longtail.checkpoint.parts import read_table
from longtail.checkpoint.report import LoadReport
from longtail.errors import CheckpointError, LongtailWarning
from longtail.table import checks, snapshot
from longtail.table.discovery import tables


def load(
    path: PathLike,
    model: Any,
    optimizers: Sequence[Any] = (),
    *,
    version: int | None = None,
    strict: bool = True,
) -> LoadReport:
    """Replaces the model's rows and dense state, and the optimizers' state, with saved ones.

    If it raises, nothing has changed.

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
    manifest = directory.manifest(version)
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
    staged = [read_table(directory, version, manifest.tables[n], named[n]) for n in shared]
    if refusals:  # Before the change, since a warning may be set to raise.
        message = "\n  ".join([f"loading version {version}, the newest whole one:", *refusals])
        warnings.warn(message, LongtailWarning, stacklevel=3)
    with restoration.applied():
        snapshot.commit(staged)
    return report
