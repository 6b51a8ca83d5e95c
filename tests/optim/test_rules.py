"""Each rule against torch's own, over many steps."""

import pytest
import torch
from plain.state import DIMS, random_keys

import longtail as lt

KEYS = torch.from_numpy(random_keys(30))

TORCH_RULES = [
    (lt.optim.SGD, torch.optim.SGD, {}),
    (lt.optim.SGD, torch.optim.SGD, {"lr": 0.1, "maximize": True}),
    (lt.optim.Adagrad, torch.optim.Adagrad, {}),
    (lt.optim.Adagrad, torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 2}),
    (lt.optim.Adam, torch.optim.SparseAdam, {}),
    (lt.optim.Adam, torch.optim.SparseAdam, {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.01}),
]


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize(("ours", "theirs", "options"), TORCH_RULES)
def test_it_equals_torch_on_sparse_gradients(isa, dim, ours, theirs, options):
    table, plain = lt.Table(dim), torch.nn.Embedding(len(KEYS), dim, sparse=True)
    module = lt.nn.Embedding(table)
    with torch.no_grad():
        plain.weight.copy_(module(KEYS))  # The table starts empty, and makes these rows itself.
    optimizers = ours([table], **options), theirs(plain.parameters(), **options)
    schedulers = [torch.optim.lr_scheduler.StepLR(one, 10, 0.5) for one in optimizers]
    for step in range(40):
        slots = torch.randint(len(KEYS), (step % 13,))
        grad = torch.randint(-64, 64, (len(slots), dim)) / 32  # Sums exactly in any order.
        module(KEYS[slots]).backward(grad)
        plain(slots).backward(grad)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    torch.testing.assert_close(module(KEYS), plain.weight)
