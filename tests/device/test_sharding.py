"""Sharded tables whose lookups run on a device. NCCL takes one rank a GPU, so two share by gloo."""

# ruff: noqa: F811

import contextlib
import os

import numpy as np
import pytest
import torch
from plain.devices import put, same_bits, seen_from_the_host, under_test
from plain.ranks import on_ranks
from plain.runs import write_logs
from plain.sharded import Net, assert_same, contents, optimizers_for, train
from torch import distributed
from training.conftest import configure, logs  # noqa: F401

import longtail as lt
from longtail.distributed.link import Link
from longtail.errors import LongtailWarning, NonFiniteGradientError
from longtail.models.recommender import Recommender
from longtail.training import trainer
from longtail.training.step import device as training_device


@pytest.fixture(autouse=True)
def _forkable(monkeypatch):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # Or the ranks' parent starts CUDA.


@contextlib.contextmanager
def joined(device, backend="gloo"):
    """Yields a list that grows with each exchange between devices."""
    trades, trade = [], Link.all_to_all_floats
    Link.all_to_all_floats = lambda self, floats, *sizes: (
        trades.append(floats.device) or trade(self, floats, *sizes)
    )
    if backend:
        distributed.init_process_group(backend)
    with under_test():
        yield trades
    assert set(trades) <= {device}


def every_kind(rank, size, device, folder, backend="gloo"):
    """Most tables' tiers hold a few rows. The last step follows a save and a load."""
    with joined(device, backend) as trades:
        torch.manual_seed(0)
        model = lt.distributed.shard(put(Net(folder / "spill", lt.storage.Device(120)), device))
        optimizers = optimizers_for(model)
        norms = [train(model, optimizers, n, slice(rank, None, size), size) for n in range(3)]
        tiers = [table.stats().tiers[0] for table in lt.tables(model).values()]
        lt.save(folder / "saved", model, optimizers)
        lt.load(folder / "saved", model, optimizers)
        norms.append(train(model, optimizers, 3, slice(rank, None, size), size))
        held = [tier.rows for tier in tiers if tier.kind == "device"]
        return contents(model), norms, held, len(trades), distributed.get_backend()


def _check(results):
    torch.manual_seed(0)
    optimizers = optimizers_for(model := Net())
    norms = [train(model, optimizers, step, slice(None)) for step in range(4)]
    assert_same([result[0] for result in results], contents(model))
    for _, found, held, trades, _ in results:
        np.testing.assert_allclose(found, norms, 1e-4)
        assert len(held) == 6
        assert all(held)
        assert trades or len(results) == 1


def test_every_kind_of_table_learns_in_its_shards_tiers_what_one_host_does(device, tmp_path):
    _check(on_ranks(2, every_kind, device, tmp_path))


@pytest.mark.cuda
@pytest.mark.parametrize("size", [1, 2])
def test_rows_and_dense_gradients_go_by_nccl(size, tmp_path):
    if torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    _check(results := on_ranks(size, on_its_own_gpu, tmp_path))
    assert "nccl" in results[0][-1]


def on_its_own_gpu(rank, size, folder):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank)
    return every_kind(rank, size, torch.device("cuda", rank), folder, None)


class Pair:
    """The same sharded tables twice: on the host, and on the device with tiers."""

    def __init__(self, rank, device):
        self.rng, self.modules = np.random.default_rng(rank), []
        for tier in (None, lt.storage.Device("1MiB")):
            tables = {
                "a": lt.Table(17, seed=1, storage=tier, evict=lt.evict.Idle(2)),
                "b": lt.Table(3, seed=2, storage=tier, dtype="bfloat16"),
            }
            self.modules.append(lt.nn.EmbeddingBagCollection(tables))
        seen_from_the_host(self.modules[1], device)
        self.model = lt.distributed.shard(torch.nn.ModuleList(self.modules))
        self.optimizers = [lt.optim.Adam(lt.tables(one), lr=0.1) for one in self.modules]

    def backward(self, bags, scale=1.0):
        keys = lt.Jagged(
            ["a", "b"], self.rng.integers(40, size=4 * bags), range(0, 4 * bags + 1, 2)
        )
        grad = torch.from_numpy(self.rng.normal(size=(bags, 20))).float() * scale
        outputs = [module(keys) for module in self.modules]
        assert same_bits(*outputs)
        torch.autograd.backward(outputs, [grad, grad])

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def check(self):
        host, device = (contents(module) for module in self.modules)
        assert host == device
        assert all(table["rows"] for table in host[0].values())


def _sizes_of_downloads(patch):
    from longtail.device.link import DeviceLink

    sizes, download = [], DeviceLink.download
    patch.setattr(
        DeviceLink, "download", lambda *given: sizes.append(len(given[1])) or download(*given)
    )
    return sizes


def same_as_the_host(rank, size, device):
    with joined(device) as trades, pytest.MonkeyPatch.context() as patch:
        pair = Pair(rank, device)
        pair.backward(9)
        pair.step()  # It makes the optimizer's state, on the host.
        downloads = _sizes_of_downloads(patch)
        trades.clear()
        for bags in ([9], [rank, 7], [0]):
            for count in bags:
                pair.backward(count)
            pair.step()
        assert len(trades) == 4 + 3
        assert not downloads  # No row and no sum has come to a host.
        pair.check()

        pair.backward(5, np.nan if rank == 1 else 1.0)
        for optimizer in pair.optimizers:
            with pytest.raises(NonFiniteGradientError):
                optimizer.step()
        pair.check()

        if rank == 0:  # It reads rows on the host, that the others send to its device.
            keys = lt.Jagged(["a", "b"], [*range(40)] * 2, range(81))
            expected = pair.modules[0](keys)
            assert same_bits(put(pair.modules[1], None)(keys), expected)
            assert len(trades) == 4 + 3 + 2
            put(pair.modules[1], device)
        lt.distributed.barrier(pair.model)

        with pair.model.join():
            for _ in range(1 + rank):
                pair.backward(6)
                pair.step()
        pair.check()
        trades.clear()
        for _ in range(2):
            pair.backward(4)
            pair.step()
        assert len(trades) == 3  # Those that were idle first say that they are back.
        pair.check()


def test_rows_go_from_device_to_device_and_come_out_as_on_the_hosts_bit_for_bit(device):
    on_ranks(3, same_as_the_host, device)


def left_on_the_cpu(rank, size):
    model = lt.distributed.shard(lt.nn.Embedding(lt.Table(2, storage=lt.storage.Device(1000))))
    optimizer = lt.optim.SGD(lt.tables(model), lr=1)
    model(range(9)).sum().backward()
    with pytest.warns(LongtailWarning, match="its module is on the CPU"):
        optimizer.step()
    return len(model.module.table)


def test_a_sharded_tier_whose_module_is_on_the_cpu_is_warned_of():
    assert sum(on_ranks(2, left_on_the_cpu)) == 9


def run_on_the_host(rank, size, config, out):
    return trainer.train(config, out).valid.metrics["click"].auc


def run_on_one_device(rank, size, device, config, out):
    os.environ["LOCAL_RANK"] = "0"
    with joined(device) as trades, pytest.MonkeyPatch.context() as patch:
        if device.type == "cpu":
            patch.setattr(Recommender, "fuses", False)  # As on a GPU.
            patch.setattr(
                training_device, "move", lambda model, *_: (put(model, device), device)[1]
            )
        return trainer.train(config, out).valid.metrics["click"].auc, len(trades)


@(pytest.mark.cuda if torch.cuda.is_available() else pytest.mark.slow)
def test_the_trainer_learns_on_two_ranks_with_tiers(tmp_path, configure, device):
    logs = write_logs(tmp_path, train=400, valid=200)  # The interpreter takes seconds a step.
    settings = [f"data.{name}={logs / name}.csv" for name in ("train", "valid")]
    settings += ["model.name=dlrm", "model.dropout=0", "train.batch_size=64"]
    [on_the_host, _] = on_ranks(2, run_on_the_host, configure(*settings), tmp_path / "cpu")
    settings += [f"train.device={device.type}", 'storage.tiers=[{kind="device", limit="1MiB"}]']
    for auc, trades in on_ranks(
        2, run_on_one_device, device, configure(*settings), tmp_path / "run"
    ):
        assert auc == pytest.approx(on_the_host, abs=0.02)
        assert trades > 10
