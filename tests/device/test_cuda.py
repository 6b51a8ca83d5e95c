"""What only a real GPU can show."""

import gc

import numpy as np
import pytest
import torch
from plain.devices import same_bits
from plain.models import Net, batch, optimizers_of, train
from plain.state import random_keys, state

import longtail as lt
from longtail.errors import StateError
from longtail.storage import Device
from longtail.table.state import state_of

pytestmark = pytest.mark.cuda
TIERS = pytest.mark.parametrize("tier", [None, Device("2MiB"), Device("1GiB")], ids=str)


def _long_run(where, tier, streams=(None,)):
    """Batches large enough for the copy stream, with the GPU kept busy, and no wait but our own."""
    tables = {str(n): lt.Table(dim, seed=n, storage=tier) for n, dim in enumerate([64, 16, 100])}
    module = lt.nn.EmbeddingBagCollection(tables, "mean").to(where)
    optimizer = lt.optim.Adam(tables, lr=0.1, shrink=0.01)
    rng, keys, offsets = np.random.default_rng(0), random_keys(200_000), np.arange(3073) * 20
    grad, outputs = torch.randn(1024, 180, generator=torch.Generator().manual_seed(0)).to(where), []
    torch.cuda.synchronize()
    for step in range(30):
        with torch.cuda.stream(streams[step % len(streams)]):
            for _ in range(1 + step % 2):
                torch.cuda._sleep(1_000_000 * (step % 7))
                drawn = keys[(len(keys) * rng.random(offsets[-1]) ** 6).astype(int)]
                outputs.append(module(lt.Jagged(tables, drawn, offsets)))
                outputs[-1].backward(grad)
        with torch.cuda.stream(streams[step // 3 % len(streams)]):
            torch.cuda._sleep(1_000_000 * (step % 5))
            optimizer.step()
    torch.cuda.synchronize()
    return torch.stack(outputs), [state(table) for table in tables.values()]


@pytest.mark.parametrize("streams", [1, 2])
@TIERS
def test_a_long_run_of_large_batches_has_the_hosts_bits(device, tier, streams):
    outputs, tables = _long_run(device, tier, [None, torch.cuda.Stream()][:streams])
    expected = _long_run("cpu", None)
    assert same_bits(outputs, expected[0])
    assert tables == expected[1]


@pytest.mark.parametrize("tier", [None, Device("1MiB")], ids=str)
def test_a_model_moves_there_and_back_with_its_gradient(device, tier):
    model = Net(storage=tier).cuda()
    optimizers = optimizers_of(model)
    train(model, optimizers, range(3))
    expected = model(*batch(9))
    expected.sum().backward()
    assert expected.is_cuda
    torch.testing.assert_close(model.cpu()(*batch(9)), expected.cpu())
    assert [state_of(table).device for table in lt.tables(model).values()] == [None] * 3
    assert lt.clip_grad_norm_(model.user, 99) > 0


def test_a_module_made_on_the_gpu_stays_there_through_a_cast():
    with torch.device("cuda"):
        module = lt.nn.Embedding(lt.Table(2))
    assert module.bfloat16()([1]).is_cuda


def test_dropping_a_model_frees_its_memory_without_the_collector(device):
    gc.collect()
    before = torch.cuda.memory_allocated()
    module = lt.nn.Embedding(lt.Table(64, storage=Device("1MiB"))).cuda()
    optimizer = lt.optim.SGD([module.table])
    module(np.arange(9000)).sum().backward()
    optimizer.step()
    assert torch.cuda.memory_allocated() >= before + 2**20
    del module, optimizer
    assert torch.cuda.memory_allocated() == before


def test_bfloat16_autocast_and_torch_compile_train_the_tables(device):
    rows = []
    for wrap in (lambda model: model, lambda model: torch.compile(model, backend="aot_eager")):
        torch.manual_seed(0)
        model = Net(storage=Device("1MiB")).cuda()
        optimizer, run = lt.optim.SGD(lt.tables(model), lr=1), wrap(model)
        for step in range(3):
            with torch.autocast("cuda", torch.bfloat16):
                out = run(*batch(step))
            out.float().sum().backward()
            optimizer.step()
        assert (out.dtype, model.user.table.stats().clock) == (torch.bfloat16, 3)
        rows.append(model.user.table.lookup(range(60)))
    np.testing.assert_allclose(*rows, atol=0.01)


def test_a_tier_that_the_gpu_has_no_room_for_loses_nothing(device, monkeypatch):
    module = lt.nn.Embedding(lt.Table(1, init=lt.init.Constant(0), storage=Device("1TiB"))).cuda()
    optimizer = lt.optim.SGD([module.table], lr=1)
    module(np.arange(10**5)).sum().backward()
    with monkeypatch.context() as patch:
        patch.setattr("longtail.device.mirror._LEAST", 2**38)
        with pytest.raises(StateError, match="lower the limit"):
            optimizer.step()
    optimizer.step()
    assert (module.table.lookup(np.arange(10**5)) == -1).all()


def test_a_cuda_graph_is_refused(device):
    module = lt.nn.Embedding(lt.Table(2)).cuda()
    module([1])
    with pytest.raises(StateError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        module([1])
