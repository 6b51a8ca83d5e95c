"""Step time beside TensorFlow Recommenders Addons, the peer whose tables grow as Longtail's do.

It runs in the Python that ADDONS_PYTHON names, and takes its turns through a pipe. Both get the
same 64-bit keys, and hold the keys that the batches have. `python -m benchmarks.addons BATCHES`
shortens it.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks import contenders
from benchmarks.harness import interleave, print_table
from benchmarks.workloads import LR, MULTI_HOT, ONE_HOT, THREADS, Workload, as_keys

BATCHES, TURN = 100, 10


def measure(python: str, workload: Workload, batches: int) -> list[str]:
    indices = workload.indices(batches)
    ours = contenders.longtail(workload, indices, filled=False)
    with tempfile.NamedTemporaryFile(suffix=".npy") as keys:
        np.save(keys.name, as_keys(indices))
        arguments = map(str, (keys.name, workload.dim, workload.bag, LR, THREADS))
        with subprocess.Popen(
            [python, Path(__file__).with_name("addons_peer.py"), *arguments],
            env=os.environ | {"TF_USE_LEGACY_KERAS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as peer:

            def ask(request: object) -> str:
                print(request, file=peer.stdin, flush=True)
                for line in peer.stdout:  # The library prints lines of its own.
                    if line.startswith("answer:"):
                        return line.removeprefix("answer:")
                sys.exit("Recommenders Addons has stopped")

            steps = {"ours": ours.step, "theirs": ask}
            interleave(steps, 1, batches)
            ms = interleave(steps, max(batches // TURN, 1), min(batches, TURN))
            assert int(ask("rows")) == sum(map(len, ours.tables))
    times = (f"{time:.2f}" for time in ms.values())
    return [f"{workload.name} step", *times, f"{ms['theirs'] / ms['ours']:.1f}x"]


def main() -> None:
    if not (python := os.environ.get("ADDONS_PYTHON")):
        print("Recommenders Addons is left out; docs/performance.md says how to set ADDONS_PYTHON.")
        return
    torch.set_num_threads(THREADS)
    batches = int(sys.argv[1]) if sys.argv[1:] else BATCHES
    rows = [measure(python, workload, batches) for workload in (ONE_HOT, MULTI_HOT)]
    print_table("Recommenders Addons", ["", "Longtail ms", "Addons ms", "vs Addons"], rows)


if __name__ == "__main__":
    main()
