"""Each fused operator beside the separate steps in torch and Arrow, forward and as a whole step.

torch gets what suits it best: a dense matrix with a row for every id, ids that are already row
numbers, its own `embedding_bag` where that applies, and sparse gradients.
"""

import itertools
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
        self.weights = torch.rand(len(self.ids))
        self.rows = torch.repeat_interleave(self.lengths)
        indices = torch.stack([self.rows, torch.arange(len(self.ids)) - self.offsets[self.rows]])
        self.coo = torch.sparse_coo_tensor(
            indices, self.ids, (bags, longest), check_invariants=True
        )
        parts = pa.LargeListArray.from_arrays(
            self.offsets.numpy(), pa.array(self.ids.numpy()).cast("string")
        )
        self.strings = pc.if_else(lengths > 0, pc.binary_join(parts, "|"), None)


def operators(
    tables: list[lt.Table], matrices: list[Tensor]
) -> Iterator[tuple[str, Forward, Forward]]:
    rng, table, matrix = np.random.default_rng(0), tables[0], matrices[0]
    data = [Bags(rng) for _ in range(BATCHES)]
    mean = lt.nn.EmbeddingBag(table, "mean", include_last_offset=True)

    def plain(
        ids: Tensor, offsets: Tensor, mode: str = "mean", rows: Tensor = matrix, **more: Any
    ) -> Tensor:
        return embedding_bag(
            ids, rows, offsets, mode=mode, sparse=True, include_last_offset=True, **more
        )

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

    edges, numbers = torch.linspace(-3, 3, 255), torch.randn(BATCHES, BAGS, 13)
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
        return (
            plain(bags.ids, bags.offsets, "sum", per_sample_weights=bags.weights) / totals[:, None]
        )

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
                plain(*bags, "sum", rows)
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


def measure(
    name: str, fused: Forward, unfused: Forward, tables: list[lt.Table], matrices: list[Tensor]
) -> list[str]:
    with torch.no_grad():
        for table, matrix in zip(tables, matrices, strict=True):
            table.upsert(np.arange(IDS), matrix)
        torch.testing.assert_close(fused(0), unfused(0), atol=1e-4, rtol=1e-4)
        forward = interleave({"fused": fused, "unfused": unfused}, 10, BATCHES)
    steps = {
        "fused": stepping(fused, lt.optim.SGD(tables, lr=1e-3)),
        "unfused": stepping(unfused, torch.optim.SGD(matrices, lr=1e-3)),
    }
    timings = forward, interleave(steps, 4, BATCHES)
    cells = (
        [f"{t['fused']:.2f}", f"{t['unfused']:.2f}", f"{t['unfused'] / t['fused']:.1f}x"]
        for t in timings
    )
    return [name, *itertools.chain(*cells)]


def main() -> None:
    torch.set_num_threads(THREADS)
    tables = [lt.Table(DIM) for _ in range(TABLES)]
    matrices = [torch.randn(IDS, DIM, requires_grad=True) for _ in range(TABLES)]
    rows = []
    for name, fused, unfused in operators(tables, matrices):
        used = slice(None if "tables" in name else 1)
        rows.append(measure(name, fused, unfused, tables[used], matrices[used]))
    header = ["", "forward ms", "unfused", "speed-up", "SGD step ms", "unfused", "speed-up"]
    print_table("Fused operators", header, rows)


if __name__ == "__main__":
    main()
