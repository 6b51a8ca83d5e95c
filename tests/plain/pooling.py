"""Pooling, one bag at a time."""

from itertools import pairwise

import torch


def pool(weight, slots, bounds, mode, weights=None, max_norm=None, padding=None):
    """Differentiable in `weight` and `weights`. `bounds` has B + 1 offsets."""
    bags = [weight[:0]]
    for start, end in pairwise(bounds.tolist()):
        kept = torch.tensor([i for i in range(start, end) if slots[i] != padding], dtype=torch.long)
        rows = weight[slots[kept]]
        if max_norm is not None:
            rows = rows * (max_norm / rows.norm(dim=1, keepdim=True)).clamp(max=1)
        w = torch.ones(len(kept), dtype=weight.dtype) if weights is None else weights[kept]
        divisor = {"mean": w.sum(), "sqrtn": w.norm()}.get(mode, 1)
        if not len(kept) or divisor == 0:
            bags.append(0 * (w @ rows)[None])
        else:
            bags.append((rows.max(0).values if mode == "max" else w @ rows / divisor)[None])
    return torch.cat(bags)


def random_bags(vocabulary, bags, longest):
    """Slots with repeats, and B + 1 offsets with some empty bags."""
    lengths = torch.randint(0, longest + 1, (bags,))
    bounds = torch.cat([torch.zeros(1, dtype=torch.long), lengths.cumsum(0)])
    return torch.randint(0, vocabulary, (int(bounds[-1]),)), bounds
