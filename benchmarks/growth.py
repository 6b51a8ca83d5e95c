"""10M keys of dim 16 into an empty table with Adagrad, 100k a call.

Growth is mostly page faults, and a virtual machine may hand free pages back to its host, which
makes them ten times slower to fault in again. So each run, in a process of its own, fills one
table on memory that has been idle and then another on memory just freed. The floor is the rate at
which the same threads can merely touch that much memory.
"""

import mmap
import multiprocessing
import statistics
import time

import numpy as np
import torch

import longtail as lt
from benchmarks.harness import memory, print_table, reset_peak
from benchmarks.workloads import THREADS

KEYS, CALL, DIM = 10_000_000, 100_000, 16
ROW_BYTES = 174
REPEATS = 3
FLOOR = ("touching the memory", "")


def fill(route: str, keys: np.ndarray) -> tuple[float, float, float]:
    """Millions of inserts a second, the slowest call in ms, and peak resident bytes a row."""
    table = lt.Table(DIM)
    module, optimizer = lt.nn.Embedding(table), lt.optim.Adagrad([table])
    rows = torch.randn(CALL, DIM)

    def train(batch: np.ndarray) -> None:
        module(batch).backward(rows[: len(batch)])
        optimizer.step()

    train(keys[:0])  # The first step gives the table its optimizer state.
    insert = train if route == "step" else lambda batch: table.upsert(batch, rows)
    reset_peak()
    before, times = memory(), []
    for batch in keys.reshape(-1, CALL):
        start = time.perf_counter()
        insert(batch)
        times.append(time.perf_counter() - start)
    assert len(table) == KEYS
    peak = memory("VmHWM") - before
    table.close()
    return KEYS / sum(times) / 1e6, 1000 * max(times), peak / KEYS


def touch() -> tuple[float, float, float]:
    pages = mmap.mmap(-1, KEYS * ROW_BYTES, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    start = time.perf_counter()
    torch.frombuffer(pages, dtype=torch.uint8)[::4096].fill_(1)
    return KEYS / (time.perf_counter() - start) / 1e6, 0, 0


def run(route: str, pattern: str) -> list[tuple[float, float, float]]:
    torch.set_num_threads(THREADS)
    keys = np.arange(KEYS, dtype=np.int64) << 32
    if pattern == "random":
        keys = np.random.default_rng(0).integers(-(2**63), 2**63, KEYS)
    time.sleep(3)
    return [touch() if (route, pattern) == FLOOR else fill(route, keys) for _ in range(4)]


def main() -> None:
    cases = [("upsert", "random"), ("upsert", "multiples of 2^32"), ("step", "random"), FLOOR]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = pool.starmap(run, cases * REPEATS, chunksize=1)
    rows = []
    for name, fills in (("just freed", slice(1, None)), ("idle", slice(1))):
        for number, case in enumerate(cases):
            results = [result for run in runs[number :: len(cases)] for result in run[fills]]
            rates, stalls, sizes = zip(*results, strict=True)
            rate = f"{statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})"
            stall = f"{statistics.median(stalls):.0f} ({max(stalls):.0f})"
            rest = ["", ""] if case == FLOOR else [stall, f"{max(sizes):.0f}"]
            rows.append([name, *case, rate, *rest])
    header = ["memory", "by", "keys", "M rows/s", "slowest call, ms (worst)", "peak bytes a row"]
    print_table("Growth", header, rows)


if __name__ == "__main__":
    main()
