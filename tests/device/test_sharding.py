"""Sharded tables whose lookups run on a device. NCCL takes one rank a GPU, so two share by gloo."""

# ruff: noqa: F811

import os
import warnings

import numpy as np
import pytest
import torch
from plain.devices import put
from plain.ranks import on_ranks
from plain.sharded import assert_same, contents, optimizers_for, train
from torch import distributed
from training.conftest import configure, logs  # noqa: F401

import longtail as lt
from longtail.training import trainer


@pytest.fixture(autouse=True)
def _forkable(monkeypatch):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # Or the ranks' parent starts CUDA.


class Net(torch.nn.Module):
    def __init__(self, tier):
        super().__init__()
        torch.manual_seed(0)
        hot = lt.Table(3, storage=tier, admit=lt.admit.Counter(2), evict=lt.evict.Idle(1))
        self.hot, self.plain = lt.nn.EmbeddingBag(hot), lt.nn.EmbeddingBag(lt.Table(2))
        self.head = torch.nn.Linear(5, 1)

    def forward(self, ids):
        pooled = torch.cat([self.hot(ids[:, :2]), self.plain(ids[:, 2:4])], 1)
        return self.head(pooled.mul(30).tanh())[:, 0].cpu()


def learn(rank, size, device, backend):
    """A step alone, which fills the tier, and then two together."""
    model = put(Net(device and lt.storage.Device("1MiB")), device)
    optimizers = optimizers_for(model)
    with np.errstate(all="ignore"), warnings.catch_warnings(record=True, action="always") as caught:
        norms = [train(model, optimizers, 0, slice(None))]
        if backend == "gloo":
            distributed.init_process_group(backend)
        wrapped = lt.distributed.shard(model) if device else model
        norms += [train(wrapped, optimizers, n, slice(rank, None, size), size) for n in (1, 2)]
    told = {str(one.message) for one in caught if one.category is lt.errors.LongtailWarning}
    return contents(model), norms, told, device and distributed.get_backend()


def _check(results):
    whole, norms, *_ = learn(0, 1, None, None)
    assert_same([result[0] for result in results], whole)
    np.testing.assert_allclose([result[1] for result in results], [norms] * len(results), 1e-4)


def test_two_ranks_learn_what_one_host_does_and_say_that_the_tier_is_idle(device):
    _check(results := on_ranks(2, learn, device, "gloo"))
    assert all("since it is sharded" in told for _, _, (told,), _ in results)


@pytest.mark.cuda
@pytest.mark.parametrize("size", [1, 2])
def test_the_dense_gradients_go_by_nccl(size):
    if torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    _check(results := on_ranks(size, learn_on_its_own_gpu))
    assert "nccl" in results[0][3]


def learn_on_its_own_gpu(rank, size):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank)
    return learn(rank, size, torch.device("cuda", rank), None)


def run_on_one_gpu(rank, size, config, out):
    os.environ["LOCAL_RANK"] = "0"
    distributed.init_process_group("gloo")
    return trainer.train(config, out).valid.metrics["click"].auc


@pytest.mark.cuda
def test_the_trainer_learns_on_two_ranks(tmp_path, configure):
    alone = trainer.train(configure("model.dropout=0"), tmp_path / "cpu")
    config = configure("model.dropout=0", "train.device=cuda")
    aucs = on_ranks(2, run_on_one_gpu, config, tmp_path / "gpu")
    assert aucs[0] == pytest.approx(alone.valid.metrics["click"].auc, abs=0.02)
