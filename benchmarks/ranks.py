"""DLRM on two ranks of one thread beside one rank of one thread, and what crosses the wire."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, distributed, nn

import longtail as lt
from benchmarks.harness import interleave, print_table
from benchmarks.networks import DLRM, NUMBERS
from benchmarks.workloads import BATCH, LR, ONE_HOT, as_keys
from longtail.table.shard import owners

ROUNDS, TURN = 100, 2  # Short turns, since the speed of a shared machine drifts within seconds.


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tables = {name: lt.Table(ONE_HOT.dim) for name in ONE_HOT.features}
        self.bags, self.net = lt.nn.EmbeddingBagCollection(tables), DLRM()

    def forward(self, keys: np.ndarray, numbers: Tensor) -> Tensor:
        bags = lt.Jagged(ONE_HOT.features, keys.ravel(), np.arange(keys.size + 1))
        return self.net(self.bags(bags), numbers)


def stepper(model: nn.Module, batches: np.ndarray) -> Callable[[int], None]:
    dense = torch.optim.Adagrad(model.parameters(), lr=LR, fused=True)
    sparse = lt.optim.Adagrad(lt.tables(model), lr=LR)
    numbers, labels = torch.randn(batches.shape[2], NUMBERS), torch.rand(batches.shape[2], 1)

    def step(number: int) -> None:
        logits = model(batches[number % len(batches)], numbers)
        nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        sparse.step()
        dense.step()
        dense.zero_grad()

    return step


def speeds(rank: int, keys: np.ndarray) -> tuple[dict[str, float], float]:
    """Milliseconds a step; rank 1 sleeps while rank 0 works alone. Then the dense bytes."""
    halves = np.ascontiguousarray(np.split(keys[0::2], 2, axis=2)[rank])
    alone, apart = Model(), Model()
    for table in (*lt.tables(alone).values(), *lt.tables(apart).values()):
        table.local = True
    one, unshared = stepper(alone, keys[0::2]), stepper(apart, halves)

    def shared(batches: np.ndarray) -> Callable[[int], None]:
        return stepper(lt.distributed.shard(Model()), np.ascontiguousarray(batches))

    contenders = {
        "one": lambda number: (rank or one(number), distributed.barrier()),
        "split": shared(halves),
        "apart": lambda number: (unshared(number), distributed.barrier()),
        "each": shared(keys[rank::2]),
    }
    interleave(contenders, 1, TURN)
    ms = interleave(contenders, ROUNDS, TURN, first_round=1)
    return ms, 4 * sum(parameter.numel() for parameter in alone.parameters())


def sent_by(batches: np.ndarray) -> float:
    """The bytes that one rank sends a step for the tables."""
    model = lt.distributed.shard(Model())
    step, link = stepper(model, batches), model._exchange.link
    sizes = []
    for number in range(len(batches)):
        before = link.sent
        step(number)
        sizes.append(link.sent - before)
    return statistics.median(sizes)


def unevenness(shards: int) -> float:
    """The fullest or emptiest shard, over patterns of 4M ids."""
    patterns = (np.arange(4_000_000) * stride for stride in (1, 2, 1000, 1024, 2**32))
    counts = np.array([np.bincount(owners(ids, shards)) for ids in patterns])
    return float(abs(counts / counts.mean() - 1).max())


def on_a_rank() -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    rank, keys = distributed.get_rank(), as_keys(ONE_HOT.indices(2 * (ROUNDS + 1) * TURN))
    ms, dense = speeds(rank, keys)
    tables = sent_by(keys[rank:10:2])
    unrepeated = sent_by(as_keys(np.arange(keys[:3].size).reshape(keys[:3].shape)))
    if rank == 0:
        rows = [
            [name, f"{ms[key]:.1f}", f"{rate * 1000:,.0f}", f"{rate * ms['one'] / BATCH:.2f}x"]
            for name, key, rate in [
                ("one rank, batch 2,048", "one", BATCH / ms["one"]),
                ("two ranks, 1,024 each", "split", BATCH / ms["split"]),
                ("the same, exchanging nothing", "apart", BATCH / ms["apart"]),
                ("two ranks, 2,048 each", "each", 2 * BATCH / ms["each"]),
            ]
        ]
        print_table("Speed", ["", "ms a step", "samples/s", "vs one rank"], rows)
        sizes = {"tables": tables, "tables, with no id repeated": unrepeated, "dense": dense}
        print_table("Sent", ["", "MB"], [[name, f"{n / 1e6:.2f}"] for name, n in sizes.items()])
        evenness = [[n, f"{unevenness(n):.1%}"] for n in (2, 3, 8, 48, 256)]
        print_table("Shards", ["shards", "furthest from even"], evenness)
    distributed.barrier()
    distributed.destroy_process_group()


def main() -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command = [*launcher, "--master-addr", "127.0.0.1", "-m", "benchmarks.ranks"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    on_a_rank() if "RANK" in os.environ else main()
