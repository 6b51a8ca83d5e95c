"""`Predictor` on one user's candidates, beside any other release; and what `--dense` costs in AUC.

    python -m benchmarks.candidates [deepfm] [din] [items] [auc] [--keep FOLDER]

LONGTAIL_BENCH_BEFORE names another release's `longtail`, which trains on the same rows.
With --keep, the logs, runs and bundles are made only if FOLDER does not have them yet.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import public
from benchmarks.harness import BEFORE, print_table
from benchmarks.input import some_rows
from longtail.data.formats.options import CRITEO_IDS, CRITEO_NUMBERS

OURS = Path(sys.executable).with_name("longtail")
USER, ITEM = [*CRITEO_NUMBERS, *CRITEO_IDS[:13]], list(CRITEO_IDS[13:])
TRAINED, FRESH, ITEMS, HISTORY = 100_000, 50_000, 20_000, 50
TURNS, ROUNDS = {1: 200, 100: 50, 500: 20}, 25
PRECISIONS = ("bfloat16", "int8")

# Given a file, it scores all its requests, and given a number, so many more. Each has just been
# parsed, as in a service, and that is not timed.
TIMER = """
import itertools, json, sys, time, longtail
predict = longtail.Predictor(sys.argv[1]).predict
for order in map(json.loads, sys.stdin):
    if isinstance(order, str):
        every = open(order).readlines()
        requests, order = itertools.cycle(every), len(every)
    times = []
    for columns in map(json.loads, itertools.islice(requests, order)):
        start = time.perf_counter()
        predict(columns)
        times.append(time.perf_counter() - start)
    print(json.dumps(times), flush=True)
"""


class Contender(NamedTuple):
    command: Path
    bundle: Path
    rows: pa.Table


def bundle(command: Path, log: Path, name: str, *flags: object, dense: str = "") -> Path:
    run, out = log.with_name(f"{name}-run"), log.with_name(f"{name}-{dense or 'bundle'}")
    train = ["train", log, "--label=label", "--epochs=1", *flags, "--out", run]
    export = ["export", run, "--out", out, *["--dense", dense] * bool(dense)]
    for made, line in ((run, train), (out, export)):
        if not made.exists():
            subprocess.run([command, *map(str, line)], check=True, capture_output=True)
    return out


def contenders(
    log: Path, fresh: pa.Table, beside: Path | None, *flags: object
) -> dict[str, Contender]:
    found = {}
    if beside:
        found["before"] = Contender(
            beside, bundle(beside, log, f"{log.stem}-before", *flags), fresh
        )
    for dense in ("", *PRECISIONS):
        made = bundle(OURS, log, log.stem, *flags, dense=dense)
        found[dense or "float32"] = Contender(OURS, made, fresh)
    return found


def compare(title: str, who: Mapping[str, Contender], shared: Sequence[str]) -> None:
    """Each runs in a process of its own, on one thread, and they take turns."""
    table = []
    with ExitStack() as stack:
        timers = [stack.enter_context(timer(one.command, one.bundle)) for one in who.values()]
        file, held = Path(stack.enter_context(tempfile.TemporaryDirectory()), "requests.json"), None
        for rows, turn in TURNS.items():
            for process, one in zip(timers, who.values(), strict=True):
                if held != (held := (id(one.rows), rows)):
                    file.write_text("\n".join(map(json.dumps, requests(one.rows, rows, shared))))
                timed(process, str(file))
            laps = [[timed(process, turn) for process in timers] for _ in range(ROUNDS)]
            ms = 1000 * np.median(laps, axis=(0, 2))
            table.append([rows, *(f"{one:.3f} ({ms[0] / one:.2f}x)" for one in ms)])
    print_table(f"{title}: median ms", ["Candidates", *who], table)


def requests(fresh: pa.Table, rows: int, shared: Sequence[str]) -> list[dict[str, list[Any]]]:
    columns = {name: fresh[name] for name in fresh.column_names if name != "label"}
    return [
        {n: cells[i : i + (1 if n in shared else rows)].to_pylist() for n, cells in columns.items()}
        for i in range(0, min(len(fresh), 1000 * rows), rows)
    ]


def timer(command: Path, path: Path) -> "subprocess.Popen[str]":
    python = command.read_text().splitlines()[0].removeprefix("#!")
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([python, "-c", TIMER, path], text=True, cwd=path, **pipes)


def timed(process: Any, order: str | int) -> list[float]:
    print(json.dumps(order), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def written(rows: pa.Table, path: Path) -> tuple[Path, pa.Table]:
    """The file of the rows to train on, and the others."""
    if not path.exists():
        pq.write_table(rows[:-FRESH], path)
    return path, rows[-FRESH:]


def deepfm(folder: Path, beside: Path | None) -> None:
    rows = some_rows(np.random.default_rng(0), TRAINED + FRESH)
    log, fresh = written(rows, folder / "criteo.parquet")
    who = contenders(log, fresh, beside)
    compare("DeepFM, with 26 of Criteo's 39 columns shared", who, USER)


def din(folder: Path, beside: Path | None) -> None:
    random, count = np.random.default_rng(0), TRAINED // 5 + FRESH
    items = random.zipf(1.05, (count, 1 + HISTORY)) % ITEMS
    columns = {"label": random.random(count) < 0.2 + 0.2 * (items[:, 0] % 2)}
    columns |= {"user_id": random.integers(ITEMS, size=count)}
    for name, ids in {"item_id": items, "category": items % 200}.items():
        history = f"{name.removesuffix('_id')}_history"
        columns |= {name: ids[:, 0], history: list(ids[:, 1:])}
    log, fresh = written(pa.table(columns), folder / "histories.parquet")
    who = contenders(log, fresh, beside, "--model=din")
    compare(
        f"DIN, with a history of {HISTORY}", who, ["user_id", "item_history", "category_history"]
    )


def items(folder: Path, _: Path | None) -> None:
    """The same model is sent each item's columns, or only its id. The catalogue fits the cache."""
    random = np.random.default_rng(0)
    rows, side = some_rows(random, TRAINED + FRESH), some_rows(random, ITEMS).select(ITEM)
    ids = random.zipf(1.05, len(rows)) % ITEMS
    rows = rows.drop_columns(ITEM).append_column("item_id", pa.array(ids))
    pq.write_table(side.append_column("item_id", pa.array(range(ITEMS))), folder / "items.parquet")
    log, fresh = written(rows, folder / "joined.parquet")
    made = bundle(OURS, log, log.stem, "--join", folder / "items.parquet")
    whole = pa.table(fresh.columns + side.take(fresh["item_id"]).columns, fresh.column_names + ITEM)
    asked = {"each item's 13 columns": whole, "only items' ids": fresh}
    who = {name: Contender(OURS, made, rows) for name, rows in asked.items()}
    compare("DeepFM with a side table", who, USER)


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
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.keep or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        for name in arguments.parts:
            parts[name](folder, Path(BEFORE) if BEFORE else None)


if __name__ == "__main__":
    main()
