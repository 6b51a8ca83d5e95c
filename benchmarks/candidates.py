"""`Predictor` on one user's candidates, beside any other release; and what `--dense` costs in AUC.

    python -m benchmarks.candidates [deepfm] [din] [items] [auc] [--beside COMMAND] [--keep FOLDER]

COMMAND is another release's `longtail`, which trains its own default model on the same rows.
With --keep, the logs, runs and bundles are made only if FOLDER does not have them yet.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import public
from benchmarks.harness import print_table
from benchmarks.input import some_rows
from longtail.data.formats.options import CRITEO_IDS, CRITEO_NUMBERS

OURS = Path(sys.executable).with_name("longtail")
USER, ITEM = [*CRITEO_NUMBERS, *CRITEO_IDS[:13]], list(CRITEO_IDS[13:])
TRAINED, FRESH, ITEMS, HISTORY = 100_000, 50_000, 20_000, 50
TURNS, ROUNDS = {1: 200, 100: 50, 500: 20}, 15
PRECISIONS = ("bfloat16", "int8")

# Each line names a file of requests, the first to time, and how many.
TIMER = """
import functools, json, sys, time, longtail
predict = longtail.Predictor(sys.argv[1]).predict
load = functools.lru_cache(1)(lambda file: json.load(open(file)))
for line in sys.stdin:
    file, first, count = json.loads(line)
    requests, times = load(file), []
    for number in range(first, first + count):
        columns, start = requests[number % len(requests)], time.perf_counter()
        predict(columns)
        times.append(time.perf_counter() - start)
    print(json.dumps(times), flush=True)
"""

Contenders = dict[str, tuple[Path, Path]]
"""By name, a `longtail` command and its bundle."""


def bundle(command: Path, log: Path, name: str, *flags: object, dense: str = "") -> Path:
    run, out = log.with_name(f"{name}-run"), log.with_name(f"{name}-{dense or 'bundle'}")
    train = ["train", log, "--label=label", "--epochs=1", *flags, "--out", run]
    export = ["export", run, "--out", out, *["--dense", dense] * bool(dense)]
    for made, line in ((run, train), (out, export)):
        if not made.exists():
            subprocess.run([command, *map(str, line)], check=True, capture_output=True)
    return out


def contenders(log: Path, beside: Path | None, *flags: object) -> Contenders:
    found = (
        {"before": (beside, bundle(beside, log, f"{log.stem}-before", *flags))} if beside else {}
    )
    return found | {
        dense or "float32": (OURS, bundle(OURS, log, log.stem, *flags, dense=dense))
        for dense in ("", *PRECISIONS)
    }


def compare(title: str, who: Contenders, fresh: pa.Table, shared: Sequence[str]) -> None:
    """Each runs in a process of its own, on one thread, and they take turns."""
    columns, table = fresh.drop_columns("label").to_pydict(), []
    with ExitStack() as stack:
        timers = {name: stack.enter_context(timer(*pair)) for name, pair in who.items()}
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for rows, turn in TURNS.items():
            requests = [
                {n: cells[i : i + (1 if n in shared else rows)] for n, cells in columns.items()}
                for i in range(0, min(len(fresh), 2000 * rows), rows)
            ]
            (file := folder / f"{rows}.json").write_text(json.dumps(requests))
            ms = in_turns(timers, file, turn)
            first = next(iter(ms.values()))
            table.append([rows, *(f"{one:.3f} ({first / one:.2f}x)" for one in ms.values())])
    print_table(f"{title}: median ms", ["Candidates", *who], table)


def timer(command: Path, path: Path) -> "subprocess.Popen[str]":
    python = command.read_text().splitlines()[0].removeprefix("#!")
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([python, "-c", TIMER, path], text=True, cwd=path, **pipes)


def in_turns(timers: Mapping[str, Any], file: Path, turn: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in timers}
    for lap in range(ROUNDS + 1):
        for name, process in timers.items():
            print(json.dumps([str(file), lap * turn, turn]), file=process.stdin, flush=True)
            times[name] += json.loads(process.stdout.readline())
    return {name: 1000 * statistics.median(some[turn:]) for name, some in times.items()}


def written(rows: pa.Table, path: Path) -> tuple[Path, pa.Table]:
    """The file of the rows to train on, and the others."""
    if not path.exists():
        pq.write_table(rows[:-FRESH], path)
    return path, rows[-FRESH:]


def deepfm(folder: Path, beside: Path | None) -> None:
    rows = some_rows(np.random.default_rng(0), TRAINED + FRESH)
    log, fresh = written(rows, folder / "criteo.parquet")
    compare("DeepFM, with 26 of Criteo's 39 columns shared", contenders(log, beside), fresh, USER)


def din(folder: Path, beside: Path | None) -> None:
    random, count = np.random.default_rng(0), TRAINED // 5 + FRESH
    items = random.zipf(1.05, (count, 1 + HISTORY)) % ITEMS
    columns = {"label": random.random(count) < 0.2 + 0.2 * (items[:, 0] % 2)}
    columns |= {"user_id": random.integers(ITEMS, size=count)}
    for name, ids in {"item_id": items, "category": items % 200}.items():
        history = f"{name.removesuffix('_id')}_history"
        columns |= {name: ids[:, 0], history: list(ids[:, 1:])}
    log, fresh = written(pa.table(columns), folder / "histories.parquet")
    shared, who = (
        ["user_id", "item_history", "category_history"],
        contenders(log, beside, "--model=din"),
    )
    compare(f"DIN, with a history of {HISTORY}", who, fresh, shared)


def items(folder: Path, _: Path | None) -> None:
    """The same model is sent each item's columns, or only its id. The catalogue fits the cache."""
    random = np.random.default_rng(0)
    rows, side = some_rows(random, TRAINED + FRESH), some_rows(random, ITEMS).select(ITEM)
    ids = random.zipf(1.05, len(rows)) % ITEMS
    rows = rows.drop_columns(ITEM).append_column("item_id", pa.array(ids))
    pq.write_table(side.append_column("item_id", pa.array(range(ITEMS))), folder / "items.parquet")
    log, fresh = written(rows, folder / "joined.parquet")
    who = {"float32": (OURS, bundle(OURS, log, log.stem, "--join", folder / "items.parquet"))}
    whole = pa.table(fresh.columns + side.take(fresh["item_id"]).columns, fresh.column_names + ITEM)
    for title, asked in {"each item's 13 columns": whole, "only items' ids": fresh}.items():
        compare(f"DeepFM with a side table, sent {title}", who, asked, USER)


def auc(folder: Path, _: Path | None) -> None:
    from benchmarks.quality import data_of
    from longtail.evaluation.bundles import BundleScorer
    from longtail.exporting.zoo import exporter_for

    table = []
    for name, epochs in {"frappe": 5, "kuairand": 1}.items():
        if not public.at_hand(name):
            continue
        data, test = data_of(name)
        run, label = (
            public.trained({"data": data, "train": {"epochs": epochs}})[0],
            data["labels"][0],
        )
        figures = [exact := run.evaluate([test]).metrics[label].auc]
        for dense in ("float32", *PRECISIONS):
            out = folder / f"{name}-{dense}"
            exporter_for(run.config, run.model, out, None, None, run.store.tables, dense).write()
            figures.append(BundleScorer(out).evaluate([test]).metrics[label].auc - exact)
        table.append([name, epochs, f"{exact:.6f}", *(f"{one:+.6f}" for one in figures[1:])])
    print_table("DeepFM's test AUC", ["", "Epochs", "The run", "float32", *PRECISIONS], table)


def main() -> None:
    parts = {part.__name__: part for part in (deepfm, din, items, auc)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.keep or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        for name in arguments.parts:
            parts[name](folder, arguments.beside)


if __name__ == "__main__":
    main()
