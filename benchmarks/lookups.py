"""Step and forward time beside FBGEMM and torch."""

import torch

from benchmarks import contenders
from benchmarks.harness import interleave, print_table
from benchmarks.workloads import MULTI_HOT, ONE_HOT, THREADS, Workload

BATCHES = 300
TURN = 20


def measure(workload: Workload) -> list[list[str]]:
    indices = workload.indices(BATCHES)
    field = {
        "Longtail": contenders.longtail(workload, indices),
        "FBGEMM": contenders.fbgemm(workload, indices),
        "torch": contenders.plain_torch(workload, indices),
    }
    rows = []
    for call in ("step", "forward"):
        calls = {name: getattr(contender, call) for name, contender in field.items()}
        interleave(calls, 1, TURN)
        ms = interleave(calls, BATCHES // TURN, TURN)
        ratios = [f"{ms[peer] / ms['Longtail']:.1f}x" for peer in ("FBGEMM", "torch")]
        rows.append([f"{workload.name} {call}", *(f"{t:.2f}" for t in ms.values()), *ratios])
    return rows


def main() -> None:
    torch.set_num_threads(THREADS)
    header = ["", "Longtail ms", "FBGEMM ms", "torch ms", "vs FBGEMM", "vs torch"]
    print_table("Lookups", header, [*measure(ONE_HOT), *measure(MULTI_HOT)])


if __name__ == "__main__":
    main()
