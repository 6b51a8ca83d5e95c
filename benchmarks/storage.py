"""DLRM on the one-hot workload with a tenth of its rows in memory, beside all of them.

Every key is inserted first, and no batch comes twice. The files go in the system's temporary
folder, which TMPDIR can move to the disk under test. Linux only.
"""

import ctypes
import mmap
import os
import resource
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import longtail as lt
from benchmarks.harness import interleave, memory, print_table, reset_peak
from benchmarks.networks import DLRM, NUMBERS
from benchmarks.workloads import BATCH, LR, ONE_HOT, THREADS, as_keys
from longtail.table.budget import Budget
from longtail.table.state import state_of

KEYS = sum(ONE_HOT.sizes)
ROW_BYTES = 160  # Key, counters, vector and Adagrad's state.
CACHE = KEYS * ROW_BYTES // 10
INDEX_BYTES = 28  # A key, at most.
WARM_UP, ROUNDS, TURN = 600, 8, 10


class Trainer:
    def __init__(self, batches: np.ndarray, folder: str | None) -> None:
        self.tables = {name: lt.Table(ONE_HOT.dim) for name in ONE_HOT.features}
        self.lookup, self.net = lt.nn.EmbeddingBagCollection(self.tables), DLRM()
        self.batches, self.offsets = batches, ONE_HOT.offsets()
        self.numbers, self.labels = torch.randn(BATCH, NUMBERS), torch.rand(BATCH, 1).round()
        self.sparse = lt.optim.Adagrad(self.tables, lr=LR)
        self.dense = torch.optim.Adagrad(self.net.parameters(), lr=LR)
        self.budget = None
        if folder:  # Until the indexes' size is known.
            cache = lt.storage.Memory(CACHE + KEYS * INDEX_BYTES)
            self.budget = Budget(self.tables.values(), cache, lt.storage.Disk(folder))
        self.fill()

    def fill(self) -> None:
        rows = np.random.default_rng(0).normal(0, 0.01, (100_000, ONE_HOT.dim)).astype(np.float32)
        self.train_tables(0)  # Gives the rows their optimizer state.
        for table, size in zip(self.tables.values(), ONE_HOT.sizes, strict=True):
            for start in range(0, size, len(rows)):
                keys = as_keys(np.arange(start, min(size, start + len(rows))))
                table.upsert(keys, rows[: len(keys)])
                if self.budget:
                    self.budget.enforce_budget()

    def pooled(self, batch: int) -> torch.Tensor:
        return self.lookup(lt.Jagged(ONE_HOT.features, self.batches[batch].ravel(), self.offsets))

    def train_tables(self, batch: int) -> None:
        self.pooled(batch).square().mean().backward()
        self.sparse.step()

    def step(self, batch: int) -> None:
        pooled = self.pooled(batch)
        for table, keys in zip(self.tables.values(), self.batches[batch + 1], strict=True):
            table.prefetch(keys)
        binary_cross_entropy_with_logits(self.net(pooled, self.numbers), self.labels).backward()
        self.sparse.step()
        self.dense.step()
        self.dense.zero_grad()
        if self.budget:
            self.budget.enforce_budget()

    def tiers(self) -> np.ndarray:
        """Rows, bytes and hits, of memory and then of the disk."""
        cores = (state_of(table).synced() for table in self.tables.values())
        return np.sum([core.tier_stats()[1] for core in cores], axis=0)


def spill_files(folder: str) -> list[int]:
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [int(link.name) for link in links if os.readlink(link).startswith(folder)]


def cached_bytes(files: list[int]) -> int:
    """How much of the files the page cache holds."""
    total = 0
    for file in files:
        with mmap.mmap(file, 0) as pages:
            held = np.zeros(-(-len(pages) // mmap.PAGESIZE), np.uint8)
            start = ctypes.c_void_p(np.frombuffer(pages, np.uint8).ctypes.data)
            ctypes.CDLL(None).mincore(
                start, ctypes.c_size_t(len(pages)), held.ctypes.data_as(ctypes.c_void_p)
            )
            total += int((held & 1).sum()) * mmap.PAGESIZE
    return total


def bytes_read() -> int:
    """From disks, by this process so far."""
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def drop_cache(files: list[int]) -> None:
    for file in files:
        os.fdatasync(file)
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)


def compare(tiered: Trainer, plain: Trainer, files: list[int], first: int, cold: bool) -> list[str]:
    before, times, read_before = tiered.tiers()[:, 2], [], bytes_read()
    for lap in range(first, first + ROUNDS):
        if cold:
            drop_cache(files)
        contenders = {"tiered": tiered.step, "plain": plain.step}
        times.append(interleave(contenders, 1, TURN, first_round=lap, average=np.mean))
    cached = cached_bytes(files)
    hits, misses = tiered.tiers()[:, 2] - before
    ours, theirs = (np.median([one[name] for one in times]) for name in ("tiered", "plain"))
    return [
        f"emptied every {TURN} steps" if cold else "left alone",
        f"{cached / 2**20:,.0f}",
        f"{hits / (hits + misses):.1%}",
        f"{misses / (ROUNDS * TURN):,.0f}",
        f"{(bytes_read() - read_before) / misses:,.0f}",
        f"{ours:.1f}",
        f"{theirs:.1f}",
        f"{theirs / ours:.0%}",
    ]


def main() -> None:
    torch.set_num_threads(THREADS)
    batches = as_keys(ONE_HOT.indices(WARM_UP + 2 * ROUNDS * TURN + 1))
    DLRM()(torch.randn(BATCH, 416), torch.randn(BATCH, NUMBERS)).sum().backward()
    torch.optim.Adagrad([torch.zeros(1)])  # Torch's own start-up is no part of the tables.
    with tempfile.TemporaryDirectory() as folder:
        reset_peak()
        before = memory()
        tiered = Trainer(batches, folder)
        assert tiered.budget
        index = sum(t.stats().bytes for t in tiered.tables.values()) - tiered.tiers()[0, 1]
        tiered.budget._limit = limit = CACHE + index
        for batch in range(1, WARM_UP):
            tiered.train_tables(batch) if batch < WARM_UP - TURN else tiered.step(batch)
            tiered.budget.enforce_budget()
        peak, (cache, disk) = memory("VmHWM") - before, tiered.tiers()[:, 1]
        sizes = [KEYS * ROW_BYTES, disk, CACHE, cache, index, peak, peak - limit]
        header = [
            "rows",
            "file",
            "limit",
            "cache",
            "index",
            "peak resident",
            "over limit and index",
        ]
        row = [*(f"{size / 2**20:,.0f}" for size in sizes), f"{index / KEYS:.1f}"]
        print_table("A table ten times its limit, MiB", [*header, "index bytes a key"], [row])

        plain, files, first = Trainer(batches, None), spill_files(folder), WARM_UP // TURN
        rows = [
            compare(tiered, plain, files, first + cold * ROUNDS, cold) for cold in (False, True)
        ]
        header = ["page cache", "it held, MiB", "hit rate", "misses a step", "disk bytes a miss"]
        print_table("DLRM with a tenth in memory", [*header, "ms", "in memory, ms", "rate"], rows)


if __name__ == "__main__":
    main()
