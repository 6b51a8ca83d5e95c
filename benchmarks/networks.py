"""The dense halves of the standard DLRM and DeepFM, in plain torch, over the one-hot workload."""

import itertools

import torch
from torch import Tensor, nn

from benchmarks.workloads import ONE_HOT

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
