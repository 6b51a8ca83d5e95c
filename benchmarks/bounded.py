"""Filters and eviction: what they cost a step, whether memory levels off, and Bloom's errors."""

import multiprocessing
import statistics

import numpy as np
import torch

import longtail as lt
from benchmarks import contenders
from benchmarks.harness import interleave, memory, print_table
from benchmarks.workloads import ONE_HOT, THREADS

TURN, WARM_ROUNDS, ROUNDS = 20, 20, 25
CALL = 100_000


def step_cost() -> None:
    """No batch repeats and the limits are tight, so every step counts, admits and evicts.

    Times are means: a median would hide the steps that line up the next victims.
    """
    indices = ONE_HOT.indices(TURN * (WARM_ROUNDS + ROUNDS))
    capacity, idle = lt.evict.Capacity(10_000), lt.evict.Idle(200)
    counter, bloom = lt.admit.Counter(3), lt.admit.Bloom(3, 100_000)
    field = {
        "plain, growing": contenders.longtail(ONE_HOT, indices, False),
        "plain, holding every key": contenders.longtail(ONE_HOT, indices),
    } | {
        f"{type(admit).__name__} and {type(evict).__name__}": contenders.longtail(
            ONE_HOT, indices, False, admit=admit, evict=evict
        )
        for admit, evict in ((counter, capacity), (counter, idle), (bloom, capacity))
    }
    steps = {name: contender.step for name, contender in field.items()}

    def evicted(name: str) -> int:
        return sum(table.stats().evicted for table in field[name].tables)

    interleave(steps, WARM_ROUNDS, TURN)
    before = {name: evicted(name) for name in field}
    ms = interleave(steps, ROUNDS, TURN, first_round=WARM_ROUNDS, average=statistics.fmean)
    growing, full = list(ms.values())[:2]
    rows = [
        [name, f"{t:.2f}", f"{t / growing:.2f}x", f"{t / full:.2f}x", f"{gone / TURN / ROUNDS:.0f}"]
        for (name, t), gone in zip(ms.items(), (evicted(n) - before[n] for n in ms), strict=True)
    ]
    header = ["tables", "ms a step", "vs growing", "vs every key", "rows evicted a step"]
    print_table("The one-hot step with a filter and eviction", header, rows)


def stream(admit: lt.admit.Counter | lt.admit.Bloom) -> list[str]:
    """50M ids, of which a tenth repeat one from the step before and so are admitted."""
    torch.set_num_threads(THREADS)
    rng, table = np.random.default_rng(0), lt.Table(16, admit=admit, evict=lt.evict.Capacity(10**6))
    module, optimizer, grad = (
        lt.nn.Embedding(table),
        lt.optim.Adagrad([table]),
        torch.ones(CALL, 16),
    )
    keys, start, sizes = np.arange(CALL), memory(), []
    for step in range(1, 501):
        keys = np.append(keys[-CALL // 10 :], rng.integers(-(2**63), 2**63, CALL - CALL // 10))
        module(keys).backward(grad)
        optimizer.step()
        if step % 100 == 0:
            sizes.append(f"{(memory() - start) >> 20}")
    stats = table.stats()
    return [type(admit).__name__, *sizes, f"{stats.rows:,}", f"{stats.pending:,}"]


def false_admissions(min_count: int, error_rate: float) -> list[str]:
    """The worst case: every id comes one time too few, for five times the filter's capacity."""
    table = lt.Table(1, admit=lt.admit.Bloom(min_count, 10**6, error_rate))
    module, optimizer, size = lt.nn.Embedding(table), lt.optim.SGD([table]), table.stats().bytes
    rng, rates = np.random.default_rng(0), []
    for _ in range(50):
        module(rng.integers(-(2**63), 2**63, CALL).repeat(min_count - 1)).sum().backward()
        before = len(table)
        optimizer.step()
        rates.append((len(table) - before) / CALL)
    measured = [f"{rate:.3%}" for rate in (statistics.fmean(rates), max(rates))]
    return [str(min_count), f"{error_rate:.1%}", *measured, f"{size / 10**6:.1f}"]


def main() -> None:
    torch.set_num_threads(THREADS)
    step_cost()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.map(stream, [lt.admit.Counter(2), lt.admit.Bloom(2, 4 * 10**6)], chunksize=1)
    header = ["filter", *(f"MiB at {n}0M" for n in range(1, 6)), "rows", "counters"]
    print_table("An endless stream through Capacity(1_000_000)", header, rows)
    cases = [(2, 0.01), (3, 0.01), (10, 0.01), (3, 0.001), (3, 0.1)]
    header = ["min_count", "stated", "mean", "worst step", "bytes an id of capacity"]
    print_table("Bloom's false admissions", header, [false_admissions(*case) for case in cases])


if __name__ == "__main__":
    main()
