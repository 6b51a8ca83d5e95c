"""`lt.compile` on a GPU. Without one, a stand-in on the CPU plays the CUDA graphs."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from plain.models import optimizers_of, train
from plain.replays import Pretence
from plain.zoo import VARIANTS, random_inputs, randomised, recommender
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import longtail as lt
from longtail.errors import LongtailWarning
from longtail.graph.cuda import capture_warnings
from longtail.models.zoo import ZOO

pytestmark = pytest.mark.compiles
HAS_GPU = torch.cuda.is_available()


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.cuda) if HAS_GPU else "cpu"])
def where(request, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr("longtail.graph.backend.Cuda", Pretence)
        monkeypatch.setattr("longtail.graph.backend._device_of", lambda *_: torch.device("cpu"))
    torch.manual_seed(0)
    return request.param


class Of(nn.Module):
    """A function of a linear layer and the inputs."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4), function

    def forward(self, *inputs):
        return self.function(self.layer, *inputs)


class WithTables(nn.Module):
    def __init__(self, tier):
        super().__init__()
        self.user = lt.nn.Embedding(lt.Table(4, storage=tier))
        self.items = lt.nn.EmbeddingBag(lt.Table(4))
        self.head = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, user, items):
        return self.head(torch.cat([self.user(user), self.items(items)], 1))


def _twins(module, where, **options):
    return lt.compile(module.to(where), **options), copy.deepcopy(module)


def _tower(where):
    return _twins(Of(lambda layer, x: layer(layer(x).tanh()).sigmoid()), where)


def _replays(compiled):
    return [player.replays for one in compiled._backend.replays for player in one.players]


def _gradients(net, loss):
    return torch.autograd.grad(loss, list(net.parameters()))


def test_training_replays_with_the_same_numbers_statistics_and_dropout(where):
    layers = nn.Linear(4, 8, False), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 1)
    nets, batches, results = _twins(nn.Sequential(*layers), where), torch.randn(9, 16, 4), []
    for net in nets:
        torch.manual_seed(1)
        optimizer, held = torch.optim.SGD(net.parameters(), lr=0.1), []
        for x in batches.to(where):
            held.append(net(x.requires_grad_()))
            held[-1].square().mean().backward()
            held += [x.grad, *(weight.grad for weight in net.parameters())]
            optimizer.step()
            optimizer.zero_grad()
        results.append([held, dict(net.state_dict()), torch.rand(3, device=where)])
    assert_close(*results, rtol=1e-3, atol=1e-4)
    assert _replays(nets[0]) == [7, 5]
    assert "Forward: 7 of 9 calls replayed; CUDA graphs held: 1" in nets[0].explain()


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if HAS_GPU else pytest.mark.slow) for n in ZOO if n != "din"],
)
def test_every_model_whose_sizes_are_known_replays(where, name):
    nets = _twins(randomised(recommender(VARIANTS[name]).net).train(), where)
    for step in range(6):
        inputs, results = random_inputs(nets[1].schema).to(where), []
        for net in nets:
            torch.manual_seed(step)
            net.zero_grad()
            outputs = tree_leaves(net(inputs))
            outputs[0].square().mean().backward()
            results.append([outputs, [w.grad for w in net.parameters()], list(net.buffers())])
        assert_close(*results, rtol=2e-3, atol=2e-3)
    assert min(_replays(nets[0])) > 0


def test_tables_learn_through_a_replayed_network(where):
    nets = _twins(WithTables(lt.storage.Device("1MiB") if HAS_GPU else None), where)
    for net in nets:
        train(net, optimizers_of(net, lt.optim.SGD), range(8))
    assert_close(*(net.user.table.lookup(range(60)) for net in nets))
    assert _replays(nets[0]) == [6, 4]


def test_forwards_that_await_their_backward_keep_what_they_saved(where):
    nets = _tower(where)
    for count in (1, 1, 3, 3, 3, 12, 12, 3):
        inputs, results = torch.randn(count, 5, 4, device=where), []
        for net in nets:
            losses = [net(x).sum() for x in inputs]
            losses[0].backward(retain_graph=True)
            results.append([_gradients(net, loss) for loss in losses])
            results[-1].append([weight.grad for weight in net.parameters()])
        assert_close(*results)
    assert min(_replays(nets[0])) > 10
    assert len(nets[0]._backend.replays[0].players[0].recordings) == 8


def test_weights_that_move_or_change_are_followed(where):
    nets, x, old = _tower(where), torch.randn(5, 4, device=where), []
    for step in range(14):
        for net in nets:
            if step == 6:
                old.append(net.layer.weight.data)
                net.layer.weight.data = old[-1] * -2
            net.layer.bias.data += 0.1
        assert_close(*(_gradients(net, net(x).sum()) for net in nets))
    assert _replays(nets[0]) == [10, 6]


def test_a_weight_that_changes_before_backward_is_still_refused(where):
    compiled, x = _tower(where)[0], torch.randn(5, 4, device=where)
    for _ in range(3):
        loss = compiled(x).sum()
    with torch.no_grad():
        compiled.layer.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert _replays(compiled)[0] == 1


def test_each_shape_that_recurs_is_recorded_and_stale_ones_make_way(where, monkeypatch):
    monkeypatch.setattr("longtail.graph.replay._MOST", 2)
    monkeypatch.setattr("longtail.graph.replay._WINDOW", 10)
    nets = _tower(where)

    def replayed(sizes):
        before = _replays(nets[0])[-2:]
        for size in sizes:
            x = torch.randn(size, 4, device=where)
            assert_close(*(_gradients(net, net(x).sum()) for net in nets))
        return [new - old for new, old in zip(_replays(nets[0])[-2:], before, strict=False)]

    replayed([2, 3])
    assert replayed(range(10, 15)) == [0, 0]
    replayed([5, 6] * 4)
    assert replayed([5, 6, 7] * 3) == [6, 6]
    replayed([7] * 15)
    assert replayed([7]) == [1, 1]


def test_views_and_writes_reach_the_same_memory_as_in_eager(where):
    def function(layer, x, row, total):
        y = layer(x) + row
        total += y.sum(0)
        return y[:, 1:], y.T, x[1:], y.sum().expand(3), y[:0], (y > 0).T

    nets, data = _twins(Of(function), where), torch.randn(6, 5, 9, device=where)
    totals = torch.zeros(2, 4, device=where).unbind()
    with torch.no_grad():
        for rows in data:
            x, row = rows[:, 2:6], rows[0, :4].expand(5, 4)
            ours, theirs = (net(x, row, total) for net, total in zip(nets, totals, strict=True))
            ours[0].neg_(), theirs[0].neg_()
            assert_close(ours, theirs, check_stride=True)
            assert ours[2].data_ptr() == x[1:].data_ptr()
    assert_close(*totals)
    assert _replays(nets[0]) == [4]


def test_threads_and_modes_share_a_module(where):
    compiled, eager = _tower(where)
    inputs = torch.randn(40, 5, 4, device=where)

    def infer(x):
        with torch.inference_mode():
            return compiled(x)

    def learn(x):
        return _gradients(compiled, compiled(x).sum())

    infer(inputs[0]), learn(inputs[0])
    with ThreadPoolExecutor(3) as pool:
        outputs, gradients = list(pool.map(infer, inputs)), list(pool.map(learn, inputs))
    assert_close(torch.stack(outputs), eager(inputs))
    assert_close(gradients, [_gradients(eager, eager(x).sum()) for x in inputs])
    replays = sum(_replays(compiled))  # A call that finds its recording in use runs plainly.
    assert replays > 30
    if len(_replays(compiled)) > 3:
        pytest.skip("TorchDynamo's guards raced between the threads, and it compiled anew")
    learn(inputs[0])
    assert sum(_replays(compiled)) == replays + 2


def test_a_size_that_depends_on_values_runs_plainly_with_a_warning(where):
    nets = _twins(Of(lambda layer, x: layer(x)[x > 0].sum()), where)
    with torch.no_grad():
        with pytest.warns(LongtailWarning, match="cannot be replayed.*reads values on the host"):
            nets[0](torch.randn(5, 4, device=where))
        for x in torch.randn(4, 5, 4, device=where):
            assert_close(*(net(x) for net in nets))
    assert _replays(nets[0]) == [0]


def test_without_static_alloc_nothing_is_recorded(where):
    nets = _twins(nn.Linear(4, 2), where, static_alloc=False)
    for x in torch.randn(4, 5, 4, device=where):
        assert_close(*(net(x) for net in nets))
    assert nets[0].explain() == "Graphs on another device, run as captured: 1"


def test_with_no_room_for_a_recording_it_runs_plainly(where, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("longtail.graph.replay.Recording", full)
    nets, x = _tower(where), torch.randn(5, 4, device=where)
    nets[0](x)
    with pytest.warns(LongtailWarning, match="no room"):
        nets[0](x)
    assert_close(*(net(x) for net in nets))


def test_an_operators_warning_is_captured(capfd):
    """That is how a wait for the GPU shows."""
    result, messages = capture_warnings(lambda: torch.ops.aten.std.correction(torch.ones(1)))
    assert result.isnan()
    assert ["degrees of freedom" in message for message in messages] == [True]
    assert not capfd.readouterr().err


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda layer, x: layer(x).cpu() + 1, "tensors on both"),
        (lambda layer, x: layer(x).index_put((x > 0,), x.sum(), True), "waits for the GPU"),
    ],
    ids=["host", "wait"],
)
def test_a_graph_that_needs_the_host_runs_plainly_with_a_warning(function, reason):
    nets, x = _twins(Of(function), "cuda"), torch.eye(4, device="cuda")
    with torch.no_grad():
        with pytest.warns(LongtailWarning, match=reason):
            [nets[0](x) for _ in range(3)]
        assert_close(*(net(x) for net in nets), rtol=1e-3, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_is_replayed_unless_its_seed_is_on_the_host(dropout):
    def attend(layer, x):
        y = layer(x).view(1, 2, 8, 16)
        return nn.functional.scaled_dot_product_attention(y, y, y, dropout_p=dropout)

    nets = _twins(Of(attend), "cuda")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step, x in enumerate(torch.randn(6, 64, 4, device="cuda")):
            results = []
            for net in nets:
                torch.manual_seed(step)
                results.append(_gradients(net, net(x).square().sum()))
            assert_close(*results, rtol=1e-3, atol=1e-3)
    assert any("dropout's seed" in str(one.message) for one in caught) == bool(dropout)
    assert _replays(nets[0]) == ([0, 0] if dropout else [4, 2])


@pytest.mark.cuda
def test_streams_and_the_callers_own_graph_get_their_own_results():
    (compiled, eager), streams = _tower("cuda"), [torch.cuda.Stream(), torch.cuda.Stream()]
    inputs, outputs = torch.randn(20, 5, 4, device="cuda"), []
    torch.cuda.synchronize()
    with torch.no_grad():
        for number, x in enumerate(inputs):
            with torch.cuda.stream(streams[number % 2]):
                torch.cuda._sleep(1_000_000 * (number % 3))
                outputs.append(compiled(x))
        torch.cuda.synchronize()
        assert_close(torch.stack(outputs), eager(inputs))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = compiled(inputs[0])
        inputs += 1
        graph.replay()
        assert_close(out, eager(inputs[0]))
    assert _replays(compiled) == [16]
