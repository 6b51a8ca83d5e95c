"""The core's scan, the shelf and the sampled softmax, each against a plain twin."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from longtail.bundle.rows import TableShape
from longtail.models.next_item import _earlier_items, _Softmax
from longtail.models.schema import Schema
from longtail.models.zoo.dssm import DSSMOptions
from longtail.models.zoo.sasrec import SASRecOptions
from longtail.serving.retrieval.rows import SortedRows


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("encoding", ["float32", "float16", "int8"])
@pytest.mark.parametrize(
    ("count", "dim"), [(0, 4), (1, 1), (300, 7), (700, 16), (513, 64), (90, 50)]
)
def test_a_search_is_a_plain_sort(encoding, count, dim):
    rng, shape = np.random.default_rng(count), TableShape(name="", dim=dim, encoding=encoding)
    vectors = rng.integers(-1, 2, (count, dim)).astype(np.float32) * 127  # With many exact ties.
    rows = SortedRows.of(shape, np.arange(count), vectors)
    query, hidden = rng.integers(-2, 3, dim).astype(np.float32), rng.integers(-1, count, count // 5)
    scores = vectors @ query
    order = [n for n in np.argsort(-scores, kind="stable") if n not in hidden]
    for k in (0, 1, 10, count + 5):
        target = order[k % len(order)] if order else -1
        found = rows.search(query, k, hidden, target=target)
        assert_array_equal(found.places, order[:k])
        assert_array_equal(found.scores, scores[order[:k]])
        assert found.ahead == (order.index(target) if order else 0)
    among = np.arange(0, count, 3)
    assert_array_equal(
        rows.search(query, 9, hidden, among).places, [n for n in order if n % 3 == 0][:9]
    )


def test_the_softmax_is_cross_entropy_and_a_sample_estimates_the_whole():
    torch.manual_seed(0)
    users, items = (
        torch.randn(n, 8, dtype=torch.float64).mul(0.5).requires_grad_() for n in (5, 2000)
    )
    right = torch.arange(5)
    whole = torch.nn.functional.cross_entropy(users @ items.T, right, reduction="sum")
    full = _Softmax.apply(users, items, right, torch.zeros(2000, dtype=torch.float64), right[:0])
    torch.testing.assert_close(*(torch.autograd.grad(one, (users, items)) for one in (full, whole)))
    chances, estimates = 0.05 + 0.9 * torch.rand(2000, dtype=torch.float64), []
    for _ in range(50):
        drawn = (torch.rand(2000) < chances) | (torch.arange(2000) < 5)
        estimates.append(
            _Softmax.apply(users, items[drawn], right, chances[drawn].log(), right[:0]).item()
        )
    assert_allclose([full.item(), np.mean(estimates)], whole.item(), atol=0.1)


@pytest.mark.parametrize(
    "options", [SASRecOptions(heads=2, positions=20), DSSMOptions(user="history", hidden=())]
)
def test_each_position_gets_what_its_own_history_would_alone(options):
    torch.manual_seed(0)
    net = options.build(Schema(dim=8, tasks=())).eval()
    lengths = [1, 1, 2, 5, 8, 9, 30]
    items = torch.randn(sum(lengths), 8)
    alone = [
        net(one[None], torch.tensor([n]))[0]
        for one in items.split(lengths)
        for n in range(len(one))
    ]
    torch.testing.assert_close(
        net.before_each(items, lengths), torch.stack(alone), atol=1e-5, rtol=0
    )


def test_earlier_items_are_no_rivals_unless_someone_comes_back_to_one():
    torch.manual_seed(0)
    users, items = (torch.randn(n, 8).requires_grad_() for n in (6, 40))
    which, lengths = np.array([7, 3, 7, 9, 1, 3]), np.array([1, 2, 3])
    hidden = _earlier_items(which, lengths, np.arange(6), 40)
    assert np.c_[divmod(hidden, 40)].tolist() == [[2, 3], [4, 9], [5, 9], [5, 1]]
    assert _earlier_items(which, lengths, np.array([0, 2, 5]), 40).tolist() == [43, 89, 81]
    assert not len(_earlier_items(which, np.array([3, 3]), np.arange(6), 40))
    right, hidden = torch.from_numpy(which), torch.from_numpy(hidden)
    logits = (users @ items.T).flatten().index_fill(0, hidden, -torch.inf).view(6, 40)
    plain = torch.nn.functional.cross_entropy(logits, right, reduction="sum")
    fast = _Softmax.apply(users, items, right, torch.zeros(40), hidden)
    torch.testing.assert_close(
        *([x, *torch.autograd.grad(x, (users, items))] for x in (fast, plain))
    )
