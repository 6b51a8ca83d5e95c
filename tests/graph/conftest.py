import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import longtail as lt


class Twins:
    """A compiled module and an eager copy of it."""

    def __init__(self, module, **options):
        self.eager, self.compiled = copy.deepcopy(module), lt.compile(module, **options)

    @property
    def captures(self):
        return self.compiled._backend.captures

    def train(self, mode):
        self.eager.train(mode)
        self.compiled.train(mode)

    def poison(self):
        """Fill all idle memory with bytes that are NaN as floats."""
        for capture in self.captures:
            for arena in capture.pool.arenas if capture.pool else ():
                for block in [arena, *tree_leaves(arena.blocks)]:
                    if block.holder is None:
                        block.memory[:] = 255

    def check(self, *inputs, grads=True):
        """Three times: to size the plan, to make its arena, and in that arena full of NaN."""
        for _ in range(3):
            self.poison()
            results = [_results(net, inputs, grads) for net in (self.compiled, self.eager)]
            torch.testing.assert_close(*results, rtol=1e-3, atol=2e-4)


def _results(net, inputs, grads):
    torch.manual_seed(1)
    net.zero_grad()
    inputs = tree_map_only(
        torch.Tensor, lambda x: x.clone().requires_grad_(grads and x.is_floating_point()), inputs
    )
    with torch.set_grad_enabled(grads):
        outputs = tree_leaves(net(*inputs))
    if grads:
        sum((x * torch.randn(x.shape)).sum() for x in outputs if x.requires_grad).backward()
    leaves = [x for x in (*tree_leaves(inputs), *net.parameters()) if x.requires_grad]
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
    return outputs, gradients, list(net.buffers())


@pytest.fixture(scope="session")
def twins():
    return Twins
