"""The same tables three ways, each through its public torch API."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import longtail as lt
from benchmarks.workloads import BATCH, LR, Workload, as_keys


@dataclass
class Contender:
    lookup: Callable[[int], torch.Tensor]  # From a batch's number.
    update: Callable[[], object]
    grad: torch.Tensor
    tables: Collection[lt.Table] = ()

    def step(self, batch: int) -> None:
        self.lookup(batch).backward(self.grad)
        self.update()

    def forward(self, batch: int) -> None:
        with torch.no_grad():
            self.lookup(batch)


def _grad(workload: Workload) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(BATCH, len(workload.sizes) * workload.dim, generator=generator)


def longtail(
    workload: Workload,
    indices: NDArray[np.int64],
    filled: bool = True,
    device: str = "cpu",
    **options: Any,
) -> Contender:
    """Gets 64-bit keys. Once `filled`, its tables hold every key and are as large as the peers'."""
    tables = {name: lt.Table(workload.dim, **options) for name in workload.features}
    rows = np.random.default_rng(0).normal(0, 0.01, (100_000, workload.dim)).astype(np.float32)
    for table, size in zip(tables.values(), workload.sizes, strict=True):
        for start in range(0, size if filled else 0, len(rows)):
            keys = as_keys(np.arange(start, min(size, start + len(rows))))
            table.upsert(keys, rows[: len(keys)])
    module = lt.nn.EmbeddingBagCollection(tables, mode="sum").to(device)
    optimizer = lt.optim.Adagrad(tables, lr=LR)
    features, offsets = workload.features, torch.from_numpy(workload.offsets())
    batches = [torch.from_numpy(as_keys(batch).ravel()) for batch in indices]

    def lookup(batch: int) -> torch.Tensor:
        return module(lt.Jagged(features, batches[batch % len(batches)], offsets))

    return Contender(lookup, optimizer.step, _grad(workload).to(device), tables.values())


def fbgemm(workload: Workload, indices: NDArray[np.int64]) -> Contender:
    """Table-batched, with Adagrad fused into backward, and its other settings at their defaults."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    where = (ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
    module = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(size, workload.dim, *where) for size in workload.sizes],
        optimizer=ops.OptimType.EXACT_ADAGRAD,
        learning_rate=LR,
    )
    offsets = torch.from_numpy(workload.offsets())
    batches = [torch.from_numpy(batch.ravel()) for batch in indices]
    return Contender(
        lambda batch: module(batches[batch % len(batches)], offsets), lambda: None, _grad(workload)
    )


def plain_torch(workload: Workload, indices: NDArray[np.int64]) -> Contender:
    """One sparse torch.nn.EmbeddingBag for each table."""
    torch.sparse.check_sparse_tensor_invariants.disable()
    bags = [torch.nn.EmbeddingBag(n, workload.dim, mode="sum", sparse=True) for n in workload.sizes]
    optimizer = torch.optim.Adagrad([bag.weight for bag in bags], lr=LR)
    offsets = torch.arange(BATCH) * workload.bag
    batches = [list(torch.from_numpy(batch)) for batch in indices]

    def lookup(batch: int) -> torch.Tensor:
        ids = batches[batch % len(batches)]
        return torch.cat([bag(one, offsets) for bag, one in zip(bags, ids, strict=True)], 1)

    return Contender(lookup, lambda: (optimizer.step(), optimizer.zero_grad()), _grad(workload))
