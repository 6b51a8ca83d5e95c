"""Each pattern is found and equals eager, and what only looks like one is left alone."""

import pytest
import torch
from torch import nn

from longtail import _core
from longtail.graph.layers import PRODUCT_INSTRUCTION_SETS

pytestmark = pytest.mark.compiles

ROWS, COLUMNS = torch.tril_indices(5, 5, -1)
CORE_MULTIPLIES = _core.current_isa() in PRODUCT_INSTRUCTION_SETS


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def changed_between_siblings(a, b, x):
    x = x * 2
    first = a(x)
    x.add_(1)
    return first, b(x)


def changed_before_the_pick(v):
    v = v * 2
    z = v.detach() @ v.detach().mT
    v.add_(1)
    return z[:, ROWS, COLUMNS], v


CASES = {
    "pair_dots": (lambda v: (v @ v.mT)[:, ROWS, COLUMNS], [], [(7, 5, 9)]),
    "fm": (lambda e: torch.sum(e, dim=1) ** 2 - (e**2).sum(1), [], [(7, 5, 19)]),
    "siblings": (lambda a, b, x: (a(x).relu_(), b(x)), [(6, 3), (6, 17, False)], [(7, 6)]),
    "mixture": (
        lambda w, a, b: (torch.stack([a, b], 1) * w[:, :, None]).sum(1),
        [],
        [(7, 2), (7, 5), (7, 5)],
    ),
    "difference": (lambda f, e, q: f(torch.cat([q, q - e, e], -1)), [(12, 5)], [(7, 3, 4)] * 2),
    "split_concat": (lambda x, y: torch.cat([y, *x.split(2, 1)[1:], y], 1), [], [(7, 9), (7, 1)]),
    "concat_cast": (lambda x, y: torch.cat([x, y], 1).double(), [], [(7, 9), (7, 2)]),
    "select_constant": (lambda x: torch.where(x > 0, x, torch.ones_like(x)), [], [(7, 9)]),
    "elementwise": (
        lambda x, row, column: ((x * row - column).sigmoid() / (2 + x**2)).masked_fill(x < -1, 3),
        [],
        [(3, 70, 37), (37,), (3, 1, 1)],
    ),
}


@pytest.mark.parametrize("fusion", CASES)
def test_a_pattern_is_fused_and_equals_eager(twins, fusion):
    function, linears, shapes = CASES[fusion]
    both = twins(Function(function, *(nn.Linear(*sizes) for sizes in linears)))
    both.check(*map(torch.randn, shapes))
    assert both.captures[0].fused[fusion]


def test_a_write_in_the_middle_of_a_pattern_stops_its_fusion(twins):
    both = twins(Function(changed_between_siblings, nn.Linear(4, 3), nn.Linear(4, 2)))
    both.check(torch.randn(7, 4), grads=False)
    twins(Function(changed_before_the_pick)).check(torch.randn(7, 5, 3), grads=False)


def test_packed_weights_follow_even_a_write_through_data(twins):
    both = twins(nn.Sequential(nn.Linear(9, 20), nn.ReLU(), nn.Linear(20, 3)))
    both.check(torch.randn(7, 9), grads=False)
    for net in (both.eager, both.compiled):
        net.get_submodule("2").weight.data[1, 19] += 5
        net.get_submodule("0").weight.data[19] += 1
    both.check(torch.randn(7, 9), grads=False)
    assert both.captures[0].fused["packed_weights"] == 2 * CORE_MULTIPLIES


def test_torch_multiplies_on_other_instruction_sets(twins):
    _core.select_isa("baseline")
    both = twins(nn.Sequential(nn.Linear(9, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Linear(20, 3)))
    both.check(torch.randn(7, 9))
    assert set(both.captures[0].fused) == {"batch_norm", "elementwise"}
