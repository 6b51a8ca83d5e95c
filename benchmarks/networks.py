"""The dense halves of the standard DLRM and DeepFM, in plain torch, over the one-hot workload."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.workloads import BATCH, ONE_HOT

NUMBERS = 13
FEATURES, DIM = len(ONE_HOT.sizes), ONE_HOT.dim


def mlp(*widths: int) -> nn.Sequential:
    """With a ReLU after every layer but the last."""
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(m for pair in pairs for m in (nn.Linear(*pair), nn.ReLU())))[:-1]


class DLRM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        rows, columns = torch.tril_indices(FEATURES + 1, FEATURES + 1, -1)
        self.register_buffer("pairs", rows * (FEATURES + 1) + columns)
        self.bottom = mlp(NUMBERS, 512, 256, 64, DIM).append(nn.ReLU())
        self.top = mlp(DIM + len(self.pairs), 512, 256, 1)

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        x = self.bottom(numbers)
        vectors = torch.cat([x, pooled], 1).view(-1, FEATURES + 1, DIM)
        dots = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([x, dots], 1))


class DeepFM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.deep = mlp(FEATURES * DIM + NUMBERS, 400, 400, 400, 1)

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        e = pooled.view(-1, FEATURES, DIM)
        fm = 0.5 * (e.sum(1).square() - e.square().sum(1)).sum(1, keepdim=True)
        return fm + self.deep(torch.cat([pooled, numbers], 1))


def gemm_floor(net: nn.Module) -> Callable[[int], object]:
    """The three torch.mm products of every linear layer, and nothing else."""
    products = []
    for layer in net.modules():
        if isinstance(layer, nn.Linear):
            w = layer.weight.detach().clone()
            x, grad = torch.randn(BATCH, w.shape[1]), torch.randn(BATCH, w.shape[0])
            products += [(a, b, a @ b) for a, b in [(x, w.T), (grad, w), (grad.T, x)]]
    return lambda _: [torch.mm(a, b, out=out) for a, b, out in products]
