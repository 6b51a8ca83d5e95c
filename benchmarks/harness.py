"""Timing that survives a noisy machine: contenders take turns, and only ratios are compared."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

# The `longtail` command of another release, to measure beside this one.
BEFORE = os.environ.get("LONGTAIL_BENCH_BEFORE")


def interleave(
    contenders: Mapping[str, Callable[[int], object]],
    rounds: int,
    turn: int,
    *,
    first_round: int = 0,
    average: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """Each contender's median milliseconds a call. All are called with 0, 1, 2 and so on.

    They take turns of `turn` calls, in an order that rotates from round to round.
    """
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for lap in range(first_round, first_round + rounds):
        for name in names[lap % len(names) :] + names[: lap % len(names)]:
            for call in range(lap * turn, (lap + 1) * turn):
                start = time.perf_counter()
                contenders[name](call)
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * average(samples) for name, samples in times.items()}


def memory(field: str = "VmRSS") -> int:
    """This process's resident bytes; with "VmHWM", their peak since `reset_peak`."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def machine() -> str:
    import torch

    from longtail import _core

    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    cpu = next(models, platform.machine())
    return f"{cpu}, {_core.current_isa()}, torch {torch.__version__}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, ready for docs/performance.md."""
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
