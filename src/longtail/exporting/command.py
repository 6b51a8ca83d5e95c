"""Exports a finished run, and tells what that cost in size and in quality."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.filesize import decimal

from longtail._core import serving as core
from longtail.bundle.directory import BundleManifest
from longtail.bundle.layout import Layout
from longtail.data.context.records import PAGE_BYTES
from longtail.data.context.spec import SideTable
from longtail.evaluation.bundles import BundleScorer
from longtail.evaluation.runs import TrainedRun
from longtail.exporting.tabulated import NumberTables
from longtail.exporting.zoo import exporter_for
from longtail.files import PathLike
from longtail.outages import wait_out
from longtail.run.results import Evaluation, title
from longtail.settings import checked
from longtail.urls import redacted
from longtail.wording import printable


def export_run(
    path: PathLike,
    out: PathLike,
    quantize: str | None = None,
    data: Sequence[Any] = (),
    *,
    tabulate: bool = False,
    join: Sequence[str] = (),
    dense: str = "float32",
) -> Iterator[str]:
    """Exports a run, and yields lines to print. Unreadable `data` stops it before it writes."""
    run = TrainedRun(path)
    numbers = NumberTables(run.model.net) if tabulate else None
    for table in join:
        yield from map(printable, run.refresh(checked(SideTable, **SideTable.parsed(table))))
    before = run.evaluate(data) if data else None
    exporter = exporter_for(run.config, run.model, out, quantize, numbers, run.store.tables, dense)
    rollback = wait_out(exporter.writer.bundle.rollback)
    manifest = wait_out(lambda: exporter.write(run.origin))
    where = printable(redacted(str(out)))
    yield f"Wrote version {manifest.version} of {where}: {decimal(manifest.size)}"
    if rollback:
        yield f"  That ends the rollback to version {rollback.origin.same_as}"
    pages = sum(map(len, run.store.tables))
    rows = sum(table.size() for table in exporter.tables.sources) - pages
    yield from _sizes(manifest, exporter.layout, rows, pages * (PAGE_BYTES + 8))
    if numbers:
        yield f"  numbers  {numbers.describe()}"
    if before:
        with BundleScorer(out, manifest.version) as bundle:
            yield from _changes(before, bundle.evaluate(data))


def _sizes(manifest: BundleManifest, layout: Layout, rows: int, records: int) -> Iterator[str]:
    widest = max(
        layout.tables[: layout.record_tables.start], key=lambda table: table.dim, default=None
    )
    if widest:
        size = decimal(sum(file.size for file in manifest.rows) - records)
        each = f"{widest.row_bytes} bytes and an 8-byte key at dim {widest.dim}"
        yield f"  tables   {size} for {rows:,} rows; as {widest.encoding}, each takes {each}"
    if records:
        yield f"  records  {decimal(records)} of side tables and histories"
    network = f"  network  {decimal(sum(file.size for file in manifest.networks))}"
    if layout.dense == "float32":
        yield network
    elif core.has_products(core.Precision[layout.dense]):
        yield f"{network}; its large layers run in {layout.dense}"
    else:
        yield f"{network}; this CPU has no {layout.dense} products, so here it runs in float32"


def _changes(before: Evaluation, after: Evaluation) -> Iterator[str]:
    yield f"On {before.rows:,} rows:"
    for label, old in before.metrics.items():
        for name in ("auc", "logloss", "rmse", "ndcg@10"):
            was, now = old.figures().get(name), after.metrics[label].figures().get(name)
            if was is not None and now is not None:
                figures = f"{was:.6f} in the run, {now:.6f} in the bundle ({now - was:+.6f})"
                yield f"  {printable(label)}: {title(name)} {figures}"
