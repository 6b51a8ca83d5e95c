"""Tables on a GPU beside torch.nn.EmbeddingBag, and whole commands beside the same on the CPU.

`python -m benchmarks.gpu [one-hot] [multi-hot] [jobs]`. Longtail gets 64-bit keys on the host.
torch gets dense indices that are on the GPU already, and keeps every row there.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import binary_cross_entropy_with_logits

import longtail as lt
from benchmarks import contenders, jobs, public
from benchmarks.contenders import Contender
from benchmarks.harness import interleave, machine, print_table
from benchmarks.input import log_file
from benchmarks.networks import DLRM, NUMBERS
from benchmarks.workloads import BATCH, LR, MULTI_HOT, ONE_HOT, Workload
from longtail.run.folder import RunFolder

# Turns are long, since cores that slept through a rival's turn are slow for the first few steps.
BATCHES, ROUNDS, TURN = 300, 6, 50
SMALL_TIER = 50_000  # Rows of each table.
Step = Callable[[int], object]


def torch_bags(
    workload: Workload, indices: NDArray[np.int64], *, joined: bool, sparse: bool
) -> Contender:
    """One EmbeddingBag for each table; or, `joined`, one for all, with the indices made ready."""
    ids = torch.from_numpy(indices).cuda().unflatten(2, (BATCH, workload.bag))
    if joined:
        firsts = torch.tensor(np.cumsum([0, *workload.sizes[:-1]])).cuda()
        ids = (ids + firsts[:, None, None]).transpose(1, 2).reshape(len(ids), 1, -1, workload.bag)
    sizes = [sum(workload.sizes)] if joined else workload.sizes
    bags = [
        torch.nn.EmbeddingBag(n, workload.dim, mode="sum", sparse=sparse, device="cuda")
        for n in sizes
    ]
    for bag in bags:
        torch.nn.init.normal_(bag.weight, std=0.01)
    optimizer = torch.optim.Adagrad([bag.weight for bag in bags], lr=LR)
    batches = [list(batch.flatten(1)) for batch in ids]
    offsets = torch.arange(ids.shape[2]).cuda() * workload.bag

    def lookup(batch: int) -> torch.Tensor:
        pooled = [
            bag(one, offsets) for bag, one in zip(bags, batches[batch % BATCHES], strict=True)
        ]
        return pooled[0].view(BATCH, -1) if joined else torch.cat(pooled, 1)

    grad = torch.randn(BATCH, len(workload.sizes) * workload.dim).cuda()
    return Contender(lookup, lambda: (optimizer.step(), optimizer.zero_grad()), grad)


def field(workload: Workload) -> dict[str, Contender]:
    indices = workload.indices(BATCHES)
    tiers = {
        "Longtail, hot rows fit": lt.storage.Device("2GiB"),
        "Longtail, small tier": lt.storage.Device(SMALL_TIER * workload.dim * 8),
        "Longtail, no tier": None,
    }
    ours = {
        name: contenders.longtail(workload, indices, device="cuda", storage=tier)
        for name, tier in tiers.items()
    }
    for contender in ours.values():  # Fills the tiers.
        for batch in range(BATCHES):
            contender.step(batch)
    return ours | {
        "torch, sparse": torch_bags(workload, indices, joined=False, sparse=True),
        "torch, dense": torch_bags(workload, indices, joined=False, sparse=False),
        "torch, sparse, tables joined": torch_bags(workload, indices, joined=True, sparse=True),
    }


def dlrm(contender: Contender, compiled: bool = False) -> Step:
    """A whole training step, with the dense network in bfloat16."""
    net = lt.compile(DLRM().cuda()) if compiled else DLRM().cuda()
    dense = torch.optim.Adagrad(net.parameters(), lr=LR)
    numbers, labels = torch.randn(BATCH, NUMBERS).cuda(), torch.rand(BATCH, 1).round().cuda()

    def step(batch: int) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = binary_cross_entropy_with_logits(net(contender.lookup(batch), numbers), labels)
        loss.backward()
        contender.update()
        dense.step()
        dense.zero_grad()

    return step


def measure(steps: dict[str, Step]) -> dict[str, float]:
    """Milliseconds a step, after a turn to warm up. A turn ends once the GPU has finished it."""

    def turn(step: Step) -> Step:
        def run(number: int) -> None:
            for batch in range(number * TURN, (number + 1) * TURN):
                step(batch)
            torch.cuda.synchronize()

        return run

    turns = {name: turn(step) for name, step in steps.items()}
    interleave(turns, 1, 1)
    return {name: ms / TURN for name, ms in interleave(turns, ROUNDS, 1, first_round=1).items()}


def hit_rate(contender: Contender) -> str:
    """Of the table for which it is lowest, since the start."""
    tops = [table.stats().tiers[0] for table in contender.tables]
    rates = [top.hit_rate for top in tops if top.kind == "device"]
    return f"{min(rates):.0%}" if rates else ""


def report(title: str, rivals: dict[str, Contender], steps: dict[str, Step]) -> None:
    ms = measure(steps)
    apart, joined = min(ms["torch, sparse"], ms["torch, dense"]), ms["torch, sparse, tables joined"]
    rows = [
        [name, f"{t:.2f}", f"{apart / t:.1f}x", f"{joined / t:.2f}x", hit_rate(rivals[name])]
        for name, t in ms.items()
    ]
    print_table(title, ["", "ms a step", "vs torch", "vs joined", "lowest hit rate"], rows)


def commands(folder: Path) -> None:
    """One epoch, from the file to the finished run."""
    clicks = [log_file(folder, jobs.ROWS), "--format=criteo", "--label=label"]
    flags = {"deepfm": clicks, "dcnv2": clicks}
    if public.at_hand("ml1m_events"):
        events = public.files("ml1m_events")
        roles = "--user=user_id", "--item=item_id", "--time=position"
        flags["sasrec"] = [events["train"], "--valid", events["valid"], *roles]
    rows = [on_both(model, given, folder / model) for model, given in flags.items()]
    header = ["", "CPU, s", "GPU, s", "speed", "CPU's AUC or NDCG", "GPU's"]
    print_table("Whole commands", header, rows)


def on_both(model: str, flags: list[object], out: Path) -> list[str]:
    command = sys.executable, "-m", "longtail", "train", *flags, "--model", model, "--epochs=1"

    def train(device: str) -> Step:
        return lambda n: jobs.run(*command, "--device", device, "--out", out / f"{device}{n}")

    def score(device: str) -> str:
        [metrics] = RunFolder(out / f"{device}0").read_result().valid.metrics.values()
        return f"{metrics.score():.4f}"

    ms = interleave({device: train(device) for device in ("cpu", "cuda")}, 2, 1)
    seconds = (f"{one / 1000:.1f}" for one in ms.values())
    return [model, *seconds, f"{ms['cpu'] / ms['cuda']:.2f}x", *map(score, ms)]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA GPU")
    torch.sparse.check_sparse_tensor_invariants.disable()
    print(f"{torch.cuda.get_device_name()}; {machine()}, {torch.get_num_threads()} threads")
    for workload in (ONE_HOT, MULTI_HOT):
        if sys.argv[1:] and workload.name not in sys.argv:
            continue
        rivals = field(workload)
        report(workload.name, rivals, {name: one.step for name, one in rivals.items()})
        if workload is ONE_HOT:
            report("DLRM", rivals, {name: dlrm(one) for name, one in rivals.items()})
            steps = {name: dlrm(one, compiled=True) for name, one in rivals.items()}
            report("DLRM under lt.compile", rivals, steps)
            del steps
        del rivals
    if "jobs" in (sys.argv[1:] or ["jobs"]):
        with tempfile.TemporaryDirectory() as folder:
            commands(Path(folder))


if __name__ == "__main__":
    main()
