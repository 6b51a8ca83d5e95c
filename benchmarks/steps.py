"""What micro-batches and bfloat16 cost and save: one DeepFM step on a batch of 16,384 rows."""

import ctypes
import statistics
import time

import torch

from benchmarks.harness import memory, print_table, reset_peak
from longtail.config.layers import build_config
from longtail.data.simulate import ClickSimulator
from longtail.training.inputs.dataset import Dataset
from longtail.training.step.local import LocalBackend

ROWS, ROUNDS, HIDDEN = 16_384, 3, [400, 400]
VARIANTS = {
    "whole": {"precision": "float32"},
    "4 micro-batches": {"precision": "float32", "micro_batches": 4},
    "16 micro-batches": {"precision": "float32", "micro_batches": 16},
    "bfloat16": {"precision": "bfloat16"},
}
_M_MMAP_THRESHOLD = -3


def main() -> None:
    torch.set_num_threads(1)  # CPU time is then the step's own, whatever else the machine runs.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # So freed tensors leave the process.
    simulator = ClickSimulator()
    log, other = simulator.draw(ROWS)[0], simulator.draw(100)[0]
    steps = {}
    for name, train in VARIANTS.items():
        settings = {"model": {"hidden": HIDDEN}, "train": {"batch_size": ROWS, **train}}
        data = Dataset(
            build_config({"data": {"labels": "click"}}, settings), train=log, valid=other
        )
        [batch], backend = data.epoch(1), LocalBackend(data.config)
        backend.step(batch[:64])
        steps[name] = backend, batch
    seconds, peaks = {name: [] for name in steps}, {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, (backend, batch) in steps.items():
            reset_peak()
            before, start = memory(), time.process_time()
            backend.step(batch)
            seconds[name].append(time.process_time() - start)
            peaks[name].append(memory("VmHWM") - before)
    whole = statistics.median(seconds["whole"])
    rows = (
        [
            name,
            f"{statistics.median(peaks[name]) / 1e6:.0f}",
            f"{statistics.median(each) / whole:.1f}",
        ]
        for name, each in seconds.items()
    )
    print_table("One step", ["", "Peak memory above rest (MB)", "CPU time (whole = 1)"], rows)


if __name__ == "__main__":
    main()
