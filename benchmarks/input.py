"""Reading a log in Criteo's layout: speed beside pyarrow, its cost to training, and its memory.

Arguments: any of `parse`, `train` and `memory`. The files are made once, in the folder
LONGTAIL_BENCH_DATA if it is set.
"""

import contextlib
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.harness import interleave, memory, print_table, reset_peak
from longtail.data.epochs import Epochs
from longtail.data.formats.options import CRITEO_IDS, CRITEO_NUMBERS
from longtail.data.inference.infer import resolve
from longtail.data.options import DataOptions

ROWS, FEW_ROWS, BATCH = 5_000_000, 500_000, 1024
OPTIONS = DataOptions(labels=("label",), format="criteo")
TYPES = {name: pa.int32() for name in ("label", *CRITEO_NUMBERS)} | dict.fromkeys(
    CRITEO_IDS, pa.string()
)

# Roughly as in the Display Advertising Challenge's data.
VOCABULARIES = [1460, 583, 10**7, 2 * 10**6, 305, 24, 12517, 633, 3, 93145, 5683, 8 * 10**6, 3194]
VOCABULARIES += [27, 14992, 5 * 10**6, 10, 5652, 2173, 4, 7 * 10**6, 18, 15, 286181, 105, 142572]
MISSING_IDS = (
    dict.fromkeys([2, 3, 11, 15, 20, 23], 0.03)
    | dict.fromkeys([18, 19, 24, 25], 0.44)
    | {5: 0.12, 21: 0.76}
)
NUMBERS = [(0.45, 0.3), (0, 1.5), (0.21, 1.8), (0.22, 1.5), (0.03, 7), (0.22, 3.3), (0.04, 1.3)]
NUMBERS += [(0, 2), (0.04, 3.5), (0.45, -0.3), (0.04, 0.3), (0.77, -0.5), (0.22, 1.5)]


def some_rows(rng: np.random.Generator, rows: int) -> pa.Table:
    columns, logit = [], np.full(rows, -1.2)
    for missing, scale in NUMBERS:
        values = rng.lognormal(scale, 1.5, rows).astype(np.int64)
        columns.append(pa.array(values, mask=rng.random(rows) < missing))
    for field, size in enumerate(VOCABULARIES):
        ranks = (size ** rng.random(rows) ** 1.5).astype(np.uint64)  # A long tail.
        ids = ((ranks + field) * 0x9E3779B97F4A7C15 >> 32).astype(">u4")
        logit += (ids % 7 / 3 - 1) * 0.3
        text = np.frombuffer(ids.tobytes().hex().encode(), "S8")
        columns.append(pa.array(text, pa.string(), rng.random(rows) < MISSING_IDS.get(field, 0)))
    labels = (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int8)
    return pa.table([labels, *columns], list(TYPES))


def log_file(folder: Path, rows: int) -> Path:
    path = folder / f"criteo-{rows}.tsv"
    if not path.exists():
        options = pyarrow.csv.WriteOptions(
            include_header=False, delimiter="\t", quoting_style="none"
        )
        with (draft := path.with_suffix(".tmp")).open("wb") as file:
            for part in range(rows // 100_000):
                pyarrow.csv.write_csv(
                    some_rows(np.random.default_rng(part), 100_000), file, options
                )
        draft.rename(path)
    return path


def epochs_of(path: Path, cache: bool) -> Epochs:
    spec = resolve(OPTIONS, source := OPTIONS.open(path)).spec
    return Epochs(source, spec, OPTIONS.targets, (), OPTIONS.shuffle_rows, cache)


def drain(epochs: Epochs) -> int:
    return sum(map(len, epochs.batches(BATCH, [0])))


def parse(path: Path) -> None:
    def arrow(_: int) -> None:
        pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(column_names=list(TYPES)),
            pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=TYPES, check_utf8=False),
        )

    def first_epoch(_: int) -> None:
        drain(cached := epochs_of(path, True))
        last[:] = [cached]

    last: list[Epochs] = []
    contenders = {
        "pyarrow.csv, parsing only": arrow,
        "Longtail, streaming": lambda _: drain(epochs_of(path, False)),
        "Longtail, first epoch through the cache": first_epoch,
        "Longtail, a later epoch": lambda _: drain(last[0]),
    }
    epochs_of(path, False)  # So that no contender pays for imports.
    ms = interleave(contenders, 2, 1)
    base = next(iter(ms.values()))
    rows = [
        [n, f"{t / 1000:.2f}", f"{ROWS / t / 1000:.2f}", f"{t / base:.2f}x"] for n, t in ms.items()
    ]
    print_table("From text to batches", ["", "seconds", "M rows/s", "time vs pyarrow"], rows)


def train(path: Path) -> None:
    """One model takes turns on batches from the reader and on others from memory."""
    from longtail.config.layers import build_config
    from longtail.training.inputs.dataset import Dataset
    from longtail.training.step.local import LocalBackend

    layer = {"data": {"train": str(path), "format": "criteo", "labels": "label"}}
    start = time.perf_counter()
    (data := Dataset(build_config(layer, {"train": {"epochs": 1}}))).check_validation()
    preparing = time.perf_counter() - start
    size = data.config.train.batch_size
    steps, turn = data.split.rows // size, OPTIONS.shuffle_rows // size  # A window a turn.
    rounds, backend = 4, LocalBackend(data.config)
    held = list(itertools.islice(data.epoch(1, skip=steps // 2), rounds * turn))
    with contextlib.closing(data.epoch(1)) as live:
        contenders = {
            "memory": lambda step: backend.step(held[step]),
            "file": lambda _: backend.step(next(live)),
        }
        for _ in range(40):
            backend.step(next(live))
        ms = interleave(contenders, rounds, turn, average=statistics.mean)
    seconds = {
        "batches held in memory": steps * ms["memory"] / 1000,
        "the file, steps alone": steps * ms["file"] / 1000,
        "the file, with inference and parsing": steps * ms["file"] / 1000 + preparing,
    }
    best, count = next(iter(seconds.values())), data.split.rows
    rows = [
        [name, f"{s:.1f}", f"{count / s:,.0f}", f"{best / s:.0%}"] for name, s in seconds.items()
    ]
    print_table("One epoch of DeepFM", ["from", "seconds", "rows/s", "rate"], rows)


def peak_megabytes(path: Path, cache: bool) -> float:
    before = memory()
    reset_peak()
    drain(epochs_of(path, cache))
    return (memory("VmHWM") - before) / 1e6


def peaks(paths: list[Path]) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [
            [name, *(f"{pool.apply(peak_megabytes, (path, cache)):.0f}" for path in paths)]
            for name, cache in {"streaming": False, "through the cache": True}.items()
        ]
    print_table("The reader's peak memory, MB", ["", f"{FEW_ROWS:,} rows", f"{ROWS:,} rows"], rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("LONGTAIL_BENCH_DATA", scratch))
        small, large = log_file(folder, FEW_ROWS), log_file(folder, ROWS)
        parts = {
            "parse": (parse, large),
            "train": (train, large),
            "memory": (peaks, [small, large]),
        }
        for name in sys.argv[1:] or parts:
            run, files = parts[name]
            run(files)


if __name__ == "__main__":
    main()
