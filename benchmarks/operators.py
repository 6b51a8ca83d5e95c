"""Each fused operator beside the separate steps in torch and Arrow, forward and as a whole step.

The peers gather rows and then pool them, or pool with torch's own fused `embedding_bag`. Both get
a dense matrix with a row for every id, ids that are already row numbers, and sparse gradients.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

import longtail as lt
from benchmarks.harness import interleave, print_table
from benchmarks.workloads import THREADS

IDS, DIM, BAGS, LONGEST, TABLES, BATCHES = 200_000, 16, 4096, 20, 26, 20
Forward = Callable[[int], Tensor]


class Bags:
    """A fifth of them are empty."""

    def __init__(self, rng: np.random.Generator, bags: int = BAGS, longest: int = LONGEST) -> None:
        lengths = rng.integers(1, longest + 1, bags) * (rng.random(bags) > 0.2)
        self.lengths = torch.from_numpy(lengths)
        self.offsets = torch.from_numpy(np.append(0, lengths.cumsum()))
        self.ids = torch.from_numpy((IDS ** rng.random(lengths.sum())).astype(np.int64) - 1)
        self.weights = torch.from_numpy(rng.random(len(self.ids), np.float32))
        self.rows = torch.repeat_interleave(self.lengths)
        indices = torch.stack([self.rows, torch.arange(len(self.ids)) - self.offsets[self.rows]])
        self.coo = torch.sparse_coo_tensor(
            indices, self.ids, (bags, longest), check_invariants=True
        )
        parts = pa.LargeListArray.from_arrays(
            self.offsets.numpy(), pa.array(self.ids.numpy()).cast("string")
        )
        self.strings = pc.if_else(lengths > 0, pc.binary_join(parts, "|"), None)


def gather_then_pool(rows: Tensor, ids: Tensor, offsets: Tensor, mode: str, weights: Any) -> Tensor:
    gathered, lengths = embedding(ids, rows, sparse=True), offsets.diff().long()
    gathered = gathered if weights is None else gathered * weights[:, None]
    sums = torch.zeros(len(lengths), DIM).index_add_(0, torch.repeat_interleave(lengths), gathered)
    return sums / lengths.clamp(min=1)[:, None] if mode == "mean" else sums


def torch_bag(rows: Tensor, ids: Tensor, offsets: Tensor, mode: str, weights: Any) -> Tensor:
    options = {"sparse": True, "include_last_offset": True, "per_sample_weights": weights}
    return embedding_bag(ids, rows, offsets, mode=mode, **options)


def operators(
    tables: list[lt.Table], matrices: list[Tensor], pool: Callable[..., Tensor]
) -> Iterator[tuple[str, Forward, Forward]]:
    rng, table, matrix = np.random.default_rng(0), tables[0], matrices[0]
    data = [Bags(rng) for _ in range(BATCHES)]
    mean = lt.nn.EmbeddingBag(table, "mean", include_last_offset=True)

    def plain(ids: Tensor, offsets: Tensor, mode: str = "mean", weights: Any = None) -> Tensor:
        return pool(matrix, ids, offsets, mode, weights)

    def each(forward: Callable[[Bags], Tensor]) -> Forward:
        return lambda call: forward(data[call % BATCHES])

    yield "offsets", each(lambda b: mean(b.ids, b.offsets)), each(lambda b: plain(b.ids, b.offsets))

    def from_coo(bags: Bags) -> Tensor:
        counts = torch.bincount(bags.coo._indices()[0], minlength=BAGS)
        return plain(bags.coo._values(), torch.nn.functional.pad(counts.cumsum(0), (1, 0)))

    yield "sparse COO", each(lambda b: mean(b.coo)), each(from_coo)

    def select(bags: Bags) -> Tensor:
        default = embedding(torch.tensor([0]), matrix, sparse=True)
        return torch.where(bags.offsets.diff()[:, None] > 0, plain(bags.ids, bags.offsets), default)

    filled = lt.nn.EmbeddingBag(table, "mean", include_last_offset=True, default_key=0)
    yield "default row", each(lambda b: filled(b.ids, b.offsets)), each(select)

    def split(bags: Bags) -> Tensor:
        lists = pc.split_pattern(bags.strings, "|")
        ids, offsets = lists.values.cast(pa.int32()), lists.offsets
        return plain(torch.tensor(ids.to_numpy()), torch.tensor(offsets.to_numpy()))

    delimited = lt.nn.DelimitedEmbeddingBag(table)
    yield "delimited string", each(lambda b: delimited(b.strings)), each(split)

    edges, numbers = (
        torch.linspace(-3, 3, 255),
        torch.tensor(rng.normal(size=(BATCHES, BAGS, 13))).float(),
    )
    bucketized = lt.nn.BucketizedEmbedding(table, edges)
    yield (
        "bucketized float",
        lambda call: bucketized(numbers[call % BATCHES]),
        lambda call: embedding(
            torch.bucketize(numbers[call % BATCHES], edges, right=True), matrix, sparse=True
        ),
    )

    def weighted(bags: Bags) -> Tensor:
        totals = torch.zeros(BAGS).index_add_(0, bags.rows, bags.weights).clamp_(min=1e-30)
        return plain(bags.ids, bags.offsets, "sum", bags.weights) / totals[:, None]

    yield "weighted mean", each(lambda b: mean(b.ids, b.offsets, b.weights)), each(weighted)

    names, wide = list(map(str, range(TABLES))), [Bags(rng, TABLES * BAGS, 1) for _ in range(4)]
    collection = lt.nn.EmbeddingBagCollection(dict(zip(names, tables, strict=True)))
    cuts = [[b.offsets[i * BAGS :][: BAGS + 1] for i in range(TABLES)] for b in wide]
    apart = [
        [(b.ids[o[0] : o[-1]], o - o[0]) for o in cut] for b, cut in zip(wide, cuts, strict=True)
    ]
    yield (
        f"{TABLES} tables",
        lambda call: collection(lt.Jagged(names, wide[call % 4].ids, wide[call % 4].offsets)),
        lambda call: torch.cat(
            [
                pool(rows, *bags, "sum", None)
                for bags, rows in zip(apart[call % 4], matrices, strict=True)
            ],
            1,
        ),
    )


def stepping(forward: Forward, optimizer: torch.optim.Optimizer) -> Callable[[int], None]:
    grad = torch.randn_like(forward(0))

    def step(call: int) -> None:
        forward(call).backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(field: dict[str, Forward], tables: list[lt.Table], matrices: list[Tensor]) -> list[str]:
    with torch.no_grad():
        for table, matrix in zip(tables, matrices, strict=True):
            table.upsert(np.arange(IDS), matrix)
        for peer in field.values():
            torch.testing.assert_close(peer(0), field["Longtail"](0), atol=1e-4, rtol=1e-4)
        forward = interleave(field, 6, BATCHES)
    optimizers = dict.fromkeys(field, torch.optim.SGD(matrices, lr=1e-3))
    optimizers["Longtail"] = lt.optim.SGD(tables, lr=1e-3)
    steps = {name: stepping(field[name], optimizers[name]) for name in field}
    cells = []
    for ours, *peers in (forward.values(), interleave(steps, 3, BATCHES).values()):
        cells += [f"{ours:.2f}", *(f"{peer / ours:.1f}x" for peer in peers)]
    return cells


def main() -> None:
    torch.set_num_threads(THREADS)
    tables = [lt.Table(DIM) for _ in range(TABLES)]
    matrices = [torch.randn(IDS, DIM, requires_grad=True) for _ in range(TABLES)]
    rows, both = [], (operators(tables, matrices, pool) for pool in (gather_then_pool, torch_bag))
    for (name, fused, unfused), (*_, bag) in zip(*both, strict=True):
        used = slice(None if "tables" in name else 1)
        field = {"Longtail": fused, "unfused": unfused, "embedding_bag": bag}
        rows.append([name, *measure(field, tables[used], matrices[used])])
    peers = ["vs unfused", "vs embedding_bag"]
    print_table("Fused operators", ["", "forward ms", *peers, "SGD step ms", *peers], rows)


if __name__ == "__main__":
    main()
