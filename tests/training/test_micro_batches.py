"""A step in micro-batches is the step of the whole batch, in less memory."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import longtail as lt
from longtail.data.batch import Batch
from longtail.errors import InvalidValueError
from longtail.graph.repeats import Repeats
from longtail.models.layers import mlp
from longtail.models.zoo import ZOO
from longtail.nn.pooling import distinct_bags
from longtail.training.inputs.dataset import Dataset
from longtail.training.step import stand_ins
from longtail.training.step.device import RandomState
from longtail.training.step.local import LocalBackend
from longtail.training.step.micro_batches import backward_in_parts

# SGD's update is the gradient itself, where Adam's would hide an error in its scale.
PLAIN = ["optimizer.dense.name=sgd", "optimizer.tables.name=sgd", "optimizer.wide.name=sgd"]


@pytest.fixture(scope="module")
def history_log(tmp_path_factory):
    rng, rows = np.random.default_rng(0), 400
    frame = pd.DataFrame(
        {
            "click": rng.integers(2, size=rows),
            "user_id": rng.integers(40, size=rows),
            "item_id": rng.integers(30, size=rows),
            "item_history": [rng.integers(30, size=n) for n in rng.integers(6, size=rows)],
            "item_price": rng.random(rows),
            "importance": rng.random(rows) * 2,
        }
    )
    frame["buy"] = frame["click"] * rng.integers(2, size=rows)
    frame.to_parquet(path := tmp_path_factory.mktemp("history") / "log.parquet")
    return path


def after_two_steps(config, batches, parts, fused):
    torch.manual_seed(0)
    train = config.train.model_copy(update={"micro_batches": parts})
    backend = LocalBackend(config.model_copy(update={"train": train}))
    backend._may_fuse = fused
    losses = [backend.step(batch) for batch in batches]
    tables = {name: table.to_arrow() for name, table in lt.tables(backend.model).items()}
    return {
        "losses": torch.tensor(losses),
        "network": backend.model.net.state_dict(),
        "rows": {name: np.array(rows["vector"].to_pylist()) for name, rows in tables.items()},
        "counts": {name: rows["count"].to_numpy().copy() for name, rows in tables.items()},
        "random": torch.get_rng_state(),
    }


@pytest.mark.parametrize("model", [*ZOO, "dssm model.negatives=in_batch"])
@pytest.mark.parametrize("fused", [True, False])
def test_every_model_takes_the_same_steps(configure, history_log, model, fused, monkeypatch):
    monkeypatch.setattr(stand_ins, "PIECE", 1000)
    labels = ["data.ignore=buy"] if "in_batch" in model else ["data.labels=['click', 'buy']"]
    data = [f"data.train={history_log}", "data.valid=[]", "data.weight=importance", *labels]
    small = ["tables.dim=4", "tables.init_std=0.5", "train.batch_size=50"]
    history = (
        "features.item_history={kind='id_list',table='item_id',pooling='sequence',max_length=5}"
    )
    dataset = Dataset(configure(*data, *small, *PLAIN, history, *f"model.name={model}".split()))
    batches = list(dataset.epoch(1))[:2]
    whole, parts = (after_two_steps(dataset.config, batches, count, fused) for count in (1, 3))
    torch.testing.assert_close(parts, whole, rtol=2e-3, atol=2e-5)


class Odd(nn.Module):
    """A norm that is called twice, one over positions, torch's dropout, and an unused input."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.positions = (
            nn.Linear(6, 6),
            nn.BatchNorm1d(6),
            nn.BatchNorm1d(2),
        )
        self.dropout = nn.Dropout(0.5)

    def forward(self, inputs):
        x = self.twice(self.dropout(self.twice(self.first(inputs[0])).tanh()))
        return self.positions(x.view(-1, 2, 3) ** 2).flatten(1), None


@pytest.mark.parametrize("parts", [2, 5, 100])
def test_any_arrangement_of_norms_and_a_loss_over_all_rows(parts):
    def gradients(backward):
        torch.manual_seed(0)
        net, inputs = Odd(), [torch.randn(11, 6, requires_grad=True) for _ in range(2)]
        backward(net, inputs, lambda outputs: (outputs[0] @ outputs[0].T).logsumexp(1).mean())
        return [inputs[0].grad, [p.grad for p in net.parameters()], net.state_dict()]

    whole = gradients(lambda net, inputs, loss: loss(net(inputs)).backward())
    options = {"parts": parts, "random": RandomState()}
    split = gradients(lambda net, *rest: backward_in_parts(net, net, *rest, **options))
    torch.testing.assert_close(split, whole, rtol=1e-3, atol=1e-5)


def test_other_randomness_is_the_same_in_each_pass_and_new_in_each_step():
    def run(x):
        return x * torch.rand_like(x)

    factors = []
    for _ in range(2):
        x, outputs = torch.ones(8, 3, requires_grad=True), []
        loss = lambda y, kept=outputs: kept.append(y.detach()) or y.sum()  # noqa: E731
        backward_in_parts(nn.Identity(), run, x, loss, parts=4, random=RandomState())
        assert torch.equal(x.grad, outputs[0])
        factors += x.grad.flatten().tolist()
    assert len(set(factors)) == 48


def test_a_part_of_repeated_vectors_has_only_its_own():
    keys = np.array([5, 6, 5, 7, 7, 8, 1, 1, 2, 2, 2, 3])
    batch = Batch(keys, np.arange(13), None, np.zeros((6, 0)))
    whole = Repeats.of(distinct_bags(batch, [0, 1], ["sum"] * 2), torch.randn(7, 3))
    source, index, wrap = whole.part(slice(2, 5))
    assert index.tolist() == [0, 2, 5]
    assert torch.equal(wrap(source[index]).made, whole.made[2:5])


def test_a_pass_multiplies_only_what_it_needs():
    net, products = mlp(8, [8, 8], 1), Counter()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.mm.default and args[0].numel():
                products[(*args[0].shape, args[1].shape[1])] += 1
            return operator(*args, **kwargs or {})

    with Products():
        backward_in_parts(net, net, torch.randn(6, 8), torch.sum, parts=2, random=RandomState())
    # For each part: the first layer six times; the second five times, and twice backward.
    assert products[3, 8, 8] == 2 * (6 + 5 + 2)
    assert products[8, 3, 8] == 2 * 2  # The weights' gradients, once.


@pytest.mark.parametrize("fused", [True, False])
def test_the_activations_of_one_part_are_held_at_a_time(configure, fused):
    def most_bytes_saved_for_backward(parts):
        dataset = Dataset(configure("train.batch_size=2048", f"train.micro_batches={parts}"))
        backend, held = LocalBackend(dataset.config), {"now": 0, "most": 0}
        backend._may_fuse = fused

        class Saved:
            def __init__(self, tensor):
                self.tensor, self.bytes = tensor, 0 if tensor.is_leaf else tensor.nbytes
                held["now"] += self.bytes
                held["most"] = max(held.values())

            def __del__(self):
                held["now"] -= self.bytes

        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            backend.step(next(iter(dataset.epoch(1))))
        return held["most"]

    assert most_bytes_saved_for_backward(8) < most_bytes_saved_for_backward(1) / 6


def test_divergence_is_reported(configure):
    dataset = Dataset(configure("train.micro_batches=2"))
    backend = LocalBackend(dataset.config)
    next(backend.model.parameters()).data.fill_(torch.inf)
    with pytest.raises(InvalidValueError, match="diverged"):
        backend.step(next(iter(dataset.epoch(1))))
