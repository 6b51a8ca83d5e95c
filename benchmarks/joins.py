"""Whole commands with side tables, beside the same rows joined beforehand; and with histories.

Arguments: `joins` and `histories`. LONGTAIL_BENCH_ROWS is the size of the joined log and of the
smaller log of events, and LONGTAIL_BENCH_ROUNDS how often each join is run.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.harness import interleave, print_table

ROWS = int(os.environ.get("LONGTAIL_BENCH_ROWS", 2_000_000))
ROUNDS = int(os.environ.get("LONGTAIL_BENCH_ROUNDS", 3))
WRITERS = {"csv": pyarrow.csv.write_csv, "parquet": pq.write_table}
HISTORY = ("--user=user_id", "--item=item_id")
ITEMS = 50_000


def train(out: Path, *flags: object) -> tuple[float, float]:
    """Runs one epoch, and returns its seconds and its peak memory in MiB."""
    shutil.rmtree(out, ignore_errors=True)
    command = ["train", *map(str, flags), "--label=click", "--epochs=1", f"--out={out}"]
    start = time.perf_counter()
    with tempfile.TemporaryFile() as said:
        process = subprocess.Popen(
            [sys.executable, "-m", "longtail", *command], stdout=said, stderr=said
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            said.seek(0)
            sys.exit(said.read().decode())
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def events(rng: np.random.Generator, rows: int, users: int) -> pa.Table:
    """A month's log in no order. Half of its rows are clicks."""
    items = rng.zipf(1.2, rows) % ITEMS
    clicks = (rng.random(rows) < np.where(items % 2, 0.4, 0.6)).astype(np.int8)
    times = 1_700_000_000 + rng.integers(30 * 86_400, size=rows)
    columns = [clicks, rng.integers(users, size=rows), items, times]
    return pa.table(columns, ["click", "user_id", "item_id", "timestamp"])


def side_table(rng: np.random.Generator, owner: str, rows: int) -> pa.Table:
    """Six columns of ids and six of numbers."""
    columns = {f"{owner}_id": np.arange(rows)}
    for n in range(6):
        columns[f"{owner}_kind{n}"] = np.char.add(
            "k", rng.integers(4**n * 3, size=rows).astype(str)
        )
        columns[f"{owner}_score{n}"] = rng.lognormal(size=rows).round(3)
    return pa.table(columns)


def joins(folder: Path) -> None:
    rng, rows = np.random.default_rng(0), []
    tables = {"log": events(rng, ROWS, ROWS // 10)}
    tables |= {"user": side_table(rng, "user", ROWS // 10), "item": side_table(rng, "item", ITEMS)}
    whole = tables["log"]
    for owner in ("user", "item"):
        side = tables[owner].take(whole[f"{owner}_id"]).drop_columns(f"{owner}_id")
        whole = pa.table(whole.columns + side.columns, whole.column_names + side.column_names)
    for kind, write in WRITERS.items():
        paths = {name: folder / f"{name}.{kind}" for name in (*tables, "whole")}
        for name, table in (tables | {"whole": whole}).items():
            write(table, paths[name])
        commands = {
            "joined": [paths["log"], "--join", paths["user"], "--join", paths["item"]],
            "before": [paths["whole"]],
        }
        calls = {
            n: lambda _, flags=flags: train(folder / "run", *flags) for n, flags in commands.items()
        }
        ms = interleave(calls, ROUNDS, 1, average=statistics.mean)
        seconds = (f"{ms[name] / 1000:.1f}" for name in commands)
        rows.append([kind, *seconds, f"{ms['joined'] / ms['before']:.2f}"])
    header = ["Files", "Seconds with --join", "Joined beforehand", "Ratio"]
    print_table(f"{ROWS:,} rows and two side tables, the mean of {ROUNDS}", header, rows)


def histories(folder: Path) -> None:
    rows = []
    for count in (ROWS, 10 * ROWS):
        rng, path = np.random.default_rng(count), folder / "events.parquet"
        with pq.ParquetWriter(path, events(rng, 1, 1).schema) as writer:
            for _ in range(count // (ROWS // 10)):  # In parts: a child's peak starts at this one's.
                writer.write_table(events(rng, ROWS // 10, ROWS))
        for flags in ((), HISTORY):
            seconds, peak = train(folder / "run", path, *flags)
            each = f"{seconds / count * 1e6:.2f}"
            rows.append(
                [f"{count:,}", "yes" if flags else "no", f"{seconds:.1f}", each, f"{peak:,.0f}"]
            )
    header = ["Rows", "History", "Seconds", "Microseconds a row", "Peak MiB"]
    print_table(f"Events of {ROWS:,} users", header, rows)


if __name__ == "__main__":
    for part in (histories, joins):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
