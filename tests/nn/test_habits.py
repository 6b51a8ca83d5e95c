"""torch's module methods act on tables, or refuse."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import longtail as lt

KEYS, OFFSETS = torch.tensor([1, 2, 3]), torch.tensor([0, 1])
LOOKUPS = {
    "embedding": lambda: (lt.nn.Embedding(lt.Table(2)), [KEYS]),
    "bag": lambda: (lt.nn.EmbeddingBag(lt.Table(2)), [KEYS, OFFSETS]),
    "collection": lambda: (
        lt.nn.EmbeddingBagCollection(dict.fromkeys("ab", lt.Table(2))),
        [lt.Jagged(["a", "b"], KEYS, [0, 1, 3])],
    ),
    "hashed": lambda: (lt.nn.MultiHashEmbedding(lt.Table(2), lt.Table(2), (7, 5), "add"), [KEYS]),
}


@pytest.fixture(params=LOOKUPS)
def lookup(request):
    """A module, its arguments, and a step that tells how many rows its tables then have."""
    module, arguments = LOOKUPS[request.param]()
    optimizer = lt.optim.SGD(lt.tables(module), lr=0.1)

    def rows_after_step():
        optimizer.step()
        return sum(map(len, lt.tables(module).values()))

    return module, arguments, rows_after_step


def test_zero_grad_discards_the_tables_gradients(lookup):
    module, arguments, rows_after_step = lookup
    module(*arguments).sum().backward()
    module.zero_grad()
    assert rows_after_step() == 0


def test_requires_grad_freezes_and_thaws_the_tables(lookup):
    module, arguments, rows_after_step = lookup
    assert not module.requires_grad_(False)(*arguments).requires_grad
    assert not any(table.trainable for table in lt.tables(module).values())
    module.requires_grad_()(*arguments).sum().backward()
    assert rows_after_step() >= 3


@pytest.mark.parametrize("habit", [nn.Module.share_memory, AveragedModel])
def test_what_cannot_reach_the_rows_is_refused_even_on_a_parent(lookup, habit):
    for module in (lookup[0], nn.Sequential(nn.Sequential(lookup[0]), nn.Linear(2, 1))):
        with pytest.raises(lt.LongtailError, match=f"{habit.__name__}.*dense layers"):
            habit(module)


def test_a_model_whose_tables_are_frozen_is_averaged():
    table = lt.Table(2)
    table.upsert(KEYS, torch.randn(3, 2))
    model = nn.Sequential(lt.nn.Embedding(table).requires_grad_(False), nn.Linear(2, 1))
    averaged = AveragedModel(model)
    averaged.update_parameters(model)
    assert torch.equal(averaged(KEYS), model(KEYS))
