"""Saving and loading 10M rows of dim 16 with Adagrad, beside one plain file of as many bytes.

The plain file is written from memory and synced, and read back into fresh memory. Files go to the
temporary directory, so set TMPDIR to choose the disk.
"""

import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import longtail as lt
from benchmarks.harness import memory, print_table, reset_peak
from benchmarks.workloads import THREADS

ROWS, DIM, CALL, REPEATS = 10_000_000, 16, 100_000, 5
COMPARED = {
    "save": "plain write",
    "load, from disk": "plain read, from disk",
    "load, cached": "plain read, cached",
    "load over a full table, cached": "plain read, cached",
    "delta of 1%": "save",
}


class Meter:
    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.extra: dict[str, int] = defaultdict(int)

    def __call__(self, name: str, call: Callable[[], object]) -> None:
        """Extra memory is the peak above both what was held before and what is kept after."""
        reset_peak()
        before, start = memory(), time.perf_counter()
        _kept = call()
        self.seconds[name].append(time.perf_counter() - start)
        self.extra[name] = max(self.extra[name], memory("VmHWM") - max(before, memory()))


def write_plain(path: Path, data: np.ndarray) -> None:
    with path.open("wb") as file:
        file.write(data.data)
        file.flush()
        os.fsync(file.fileno())


def drop_cached(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(
    meter: Meter, folder: Path, model: lt.nn.Embedding, change: Callable[[], None]
) -> None:
    saved, plain = folder / "checkpoint", folder / "plain"
    meter("save", lambda: lt.save(saved, model))
    data = np.full(sum(file.stat().st_size for file in saved.glob("v*/*")), 7, np.uint8)
    meter("plain write", lambda: write_plain(plain, data))
    data = data[:0].copy()
    change()
    meter("delta of 1%", lambda: lt.save(saved, model, delta=True))
    drop_cached(folder)
    loaded = lt.nn.Embedding(lt.Table(DIM))
    for source in ("from disk", "cached"):
        loaded.table.clear()
        meter(f"plain read, {source}", lambda: np.fromfile(plain, np.uint8))
        meter(f"load, {source}", lambda: lt.load(saved, loaded, version=1))
    meter("load over a full table, cached", lambda: lt.load(saved, loaded, version=1))
    assert len(loaded.table) == ROWS
    loaded.table.close()
    shutil.rmtree(saved)
    plain.unlink()


def main() -> None:
    torch.set_num_threads(THREADS)
    rng, model, meter = np.random.default_rng(0), lt.nn.Embedding(lt.Table(DIM)), Meter()
    optimizer, grad = lt.optim.Adagrad([model.table]), torch.randn(CALL, DIM)
    keys = rng.integers(-(2**63), 2**63, ROWS)

    def train(batch: np.ndarray) -> None:
        model(batch).backward(grad)
        optimizer.step()

    for batch in keys.reshape(-1, CALL):
        train(batch)
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(REPEATS):
            one_round(meter, Path(folder), model, lambda: train(rng.choice(keys, CALL, False)))
    median = {name: statistics.median(times) for name, times in meter.seconds.items()}
    rows = []
    for name, peer in COMPARED.items():
        ours, theirs, extra = median[name], median[peer], meter.extra[name] >> 20
        rows.append([name, f"{ours:.3f}", f"{peer}: {theirs:.3f}", f"{ours / theirs:.3f}x", extra])
    print_table("Checkpoints", ["", "seconds", "beside", "ratio", "extra MiB"], rows)


if __name__ == "__main__":
    main()
