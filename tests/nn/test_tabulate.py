"""`lt.tabulate`, against the net itself."""

import copy
import functools
import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close

import longtail as lt
from longtail import _core
from longtail.nn.tabulated import fitting
from longtail.nn.tabulated.passes import Pieces

LOW, HIGH = -1.5, 2.25
WIDTHS = [1, 127, 128, 129, 1023, 1024, 1025]


def make_net(width, activation=nn.Tanh):
    torch.manual_seed(width)
    layers = [nn.Linear(1, 8), activation(), nn.Linear(8, width), activation()]
    return nn.Sequential(*layers).double()


@functools.cache
def tabulated(width, dtype=torch.float64):
    net = make_net(width).to(dtype)
    return net, lt.tabulate(net, LOW, HIGH, 1e-9 if dtype == torch.float64 else 1e-5)


def points(table, count=40):
    """Both ends, knots, their neighbours on either side, and others."""
    knots = table.knots[:: len(table.knots) // 8 + 1]
    beside = [knots.nextafter(torch.tensor(end, dtype=knots.dtype)) for end in (LOW, HIGH)]
    others = torch.empty(count, dtype=knots.dtype).uniform_(LOW, HIGH)
    return torch.cat([table.knots[[0, -1]], knots, *beside, others])


def plain_pool(net, x, weights, offsets):
    rows = net(x.unsqueeze(1))
    return torch.stack([weights[a:b].T @ rows[a:b] for a, b in itertools.pairwise(offsets)])


def three_passes(function, *inputs):
    """The output, the gradient of each input, and the gradients of those in turn."""
    random = torch.Generator().manual_seed(0)

    def like(tensor):
        noise = torch.randn(tensor.shape, generator=random, dtype=tensor.dtype)
        return noise / math.sqrt(tensor.shape[-1]) if tensor.ndim > 1 else noise

    inputs = [one.clone().requires_grad_() for one in inputs]
    out = function(*inputs)
    cotangent = like(out).requires_grad_()
    first = grad(out, inputs, cotangent, create_graph=True)
    return [out, *first, *grad(first, [*inputs, cotangent], list(map(like, first)))]


@pytest.mark.parametrize("width", WIDTHS)
def test_all_three_passes_are_the_nets_within_1e_9(width, isa):
    net, table = tabulated(width)
    x = points(table)
    assert max(table.errors) < 1e-9
    assert_close(
        three_passes(table, x), three_passes(lambda x: net(x[:, None]), x), atol=1e-9, rtol=0
    )
    weights, offsets = torch.rand(len(x), 5).double() - 0.5, [0, 0, 1, 4, 4, 41, len(x), len(x)]
    assert_close(
        three_passes(lambda x, w: table.pool(x, w, offsets), x, weights),
        three_passes(lambda x, w: plain_pool(net, x, w, offsets), x, weights),
        atol=1e-9,
        rtol=0,
    )


@pytest.mark.parametrize("width", [1, 31, 129])
@pytest.mark.parametrize("channels", [1, 4, 9])
def test_float32_pools_in_all_three_passes(width, channels, isa):
    net, table = tabulated(width, torch.float32)
    x = points(table, 150)
    weights, offsets = torch.rand(len(x), channels) - 0.5, [0, 3, 3, 100, len(x)]
    assert_close(
        three_passes(lambda x, w: table.pool(x, w, torch.tensor(offsets)), x, weights),
        three_passes(lambda x, w: plain_pool(net, x, w, offsets), x, weights),
        atol=2e-5,
        rtol=0,
    )


def test_gradients_are_those_of_the_table_itself_inside_and_outside():
    _, table = tabulated(3)
    x = torch.tensor([-4, -0.3, 0.7, 1.1, 5], dtype=torch.float64, requires_grad=True)
    weights = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    pool = functools.partial(table.pool, offsets=[0, 2, 2, 5])
    for function, inputs in [(table, (x,)), (table.derivative, (x,)), (pool, (x, weights))]:
        assert gradcheck(function, inputs)
        assert gradgradcheck(function, inputs)


def test_a_function_and_its_derivatives():
    table = lt.tabulate(lambda x: torch.cat([x.sin(), x**5, 0 * x + 2], 1), 0, 0.3, 1e-10)
    x = torch.linspace(0, 0.3, 31, dtype=torch.float64)
    expected = [(x.sin(), x**5, 2), (x.cos(), 5 * x**4, 0), (-x.sin(), 20 * x**3, 0)]
    for order, (first, second, third) in enumerate(expected):
        columns = torch.stack([first, second, 0 * x + third], 1)
        assert_close(table.derivative(x, order), columns, atol=1e-10, rtol=0)
    assert table(x.float()).dtype == torch.float32


@pytest.mark.parametrize("net", [nn.Linear(1, 3), nn.ReLU(inplace=True), torch.ones_like])
def test_nets_that_have_no_curvature(net):
    x = torch.linspace(-1, 1, 101)[:, None]
    assert_close(lt.tabulate(net, -1, 1)(x), net(x.clone()), atol=1e-5, rtol=0)


def test_outside_the_range_it_is_the_line_of_the_nearer_end():
    net, table = tabulated(3)
    for end, step in [(LOW, -1e-9), (LOW, -2.0), (HIGH, 1e-9), (HIGH, 1e200)]:
        at = torch.tensor([[end]], dtype=torch.float64)
        value, slope = torch.autograd.functional.jvp(net, at, torch.ones_like(at))
        assert_close(table(at + step), value + slope * step, atol=1e-14, rtol=1e-14)
        assert_close(table.derivative(at + step), slope, atol=1e-14, rtol=0)
        assert not table.derivative(at + step, 2).any()
    assert table(torch.tensor([math.inf, -math.inf])).isinf().all()


def test_nan_spoils_its_own_row_and_bag_alone(isa):
    _, table = tabulated(129)
    x, weights = torch.tensor([0.5, math.nan, 1.0]).double(), torch.ones(3, 2).double()
    pooled = three_passes(lambda x, w: table.pool(x, w, [0, 1, 2, 3]), x, weights)
    for result in [*three_passes(table, x), *pooled, table.derivative(x, 2)]:
        assert result[1].isnan().all()
        assert result[[0, 2]].isfinite().all()


def test_equal_points_are_not_taken_for_padding():
    net, table = tabulated(3)
    x, weights = torch.tensor([0.5, 1, 0.5]).double(), torch.eye(4).double()[[0, 0, 0]]
    assert_close(table.pool(x, weights, [0, 3])[0, 0], net(x[:, None]).sum(0))


def test_shapes():
    _, table = tabulated(3, torch.float32)
    for shape, expected in [((), ()), ((1,), (1,)), ((0,), (0,)), ((2, 5, 1), (2, 5))]:
        assert table(torch.zeros(shape)).shape == (*expected, 3)
    assert table.pool(torch.zeros(0), torch.zeros(0, 2), [0]).shape == (0, 2, 3)
    assert table.pool(torch.zeros(2), torch.zeros(2, 0), [0, 2]).shape == (1, 0, 3)
    assert not table.pool(torch.zeros(0), torch.zeros(0, 2), [0, 0]).any()
    x, weights = torch.randn(6, 2)[:, 1], torch.randn(2, 6).T
    assert table.pool(x, weights, [0, 6]).equal(table.pool(x.clone(), weights.contiguous(), [0, 6]))


def test_no_bit_depends_on_the_threads():
    _, table = tabulated(129, torch.float32)
    x, weights, results = torch.randn(999), torch.randn(999, 4), []
    offsets = [0, *sorted(torch.randint(999, (20,)).tolist()), 999]
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append([table(x), *three_passes(lambda *a: table.pool(*a, offsets), x, weights)])
    assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("net", "tolerance"),
    [
        (make_net(5, nn.ReLU).float(), 1e-5),
        (make_net(5, nn.ReLU), 1e-9),
        (make_net(5, nn.ELU), 1e-7),
        (lambda x: (128 * math.pi * x).sin(), 1e-6),  # Zero on every knot of the first grids.
        (lambda x: (-(((x - 0.3217) / 0.002) ** 2)).exp(), 1e-6),
    ],
    ids=["relu32", "relu64", "elu", "fast", "narrow"],
)
def test_the_grid_is_refined_until_the_tolerance_holds(net, tolerance):
    table = lt.tabulate(net, -2, 2, tolerance)
    x = torch.empty(100_000, 1, dtype=table.knots.dtype).uniform_(-2, 2)
    error = (table(x) - net(x)).abs().max()
    assert table.errors.value <= tolerance
    assert error <= min(tolerance, 1.5 * table.errors.value)


@pytest.mark.parametrize(
    ("net", "arguments", "message"),
    [
        (lambda x: (x - 0.3).sign(), (0, 1), "off by .* near 0.3, where it jumps"),
        (lambda x: (1e6 * x).sin(), (0, 1), "500 at most"),
        (nn.Linear(1, 2), (0, 1, 1e-9), r"finer than float32.*net\.double"),
        (torch.log, (0, 1), "value is not finite at 0"),
        (torch.sqrt, (0, 1), "first derivative is not finite at 0"),
        (nn.Linear(2, 2), (0, 1), r"must map \(N, 1\)"),
        (nn.Linear(1, 2).forward, (0, 1), "as a module"),
        (lambda x: x.sum(), (0, 1), "it must give"),
        (lambda x: x > 0, (0, 1), "tensor of floats"),
        ("net", (0, 1), "module or a function"),
        (torch.sin, (1, 1), "high must be above 1"),
        (nn.Linear(1, 2), (1, 1 + 1e-9), "the same float32"),
        (torch.sin, (math.nan, 1), "low must be finite"),
        (torch.sin, (0, 1, 0), "tolerance must be above 0"),
    ],
)
def test_what_cannot_be_tabulated_is_refused(net, arguments, message, monkeypatch):
    monkeypatch.setattr(fitting, "_MOST_PIECES", 500)
    with pytest.raises(lt.LongtailError, match=message):
        lt.tabulate(net, *arguments)


@pytest.mark.parametrize(
    ("x", "weights", "offsets", "message"),
    [
        (torch.zeros(3, 2), torch.zeros(3, 1), [0, 3], r"x has shape \(3, 2\)"),
        (torch.arange(3), torch.zeros(3, 1), [0, 3], "x must be a dense tensor of floats"),
        (torch.zeros(3), None, [0, 3], "weights must be a tensor"),
        (torch.zeros(3), torch.zeros(3), [0, 3], r"must be \(3, C\)"),
        (torch.zeros(3), torch.zeros(3, 1), [0, 2], "the last offset is 2"),
        (torch.zeros(3), torch.zeros(3, 1), [], "the last offset is missing"),
        (torch.zeros(3), torch.zeros(3, 1), [1, 3], "must start at 0"),
        (torch.zeros(3), torch.zeros(3, 1), [0, 9, 3], r"offsets\[2\] is 3, after 9"),
        (torch.zeros(3, device="meta"), torch.zeros(3, 1), [0, 3], "runs on the CPU"),
    ],
)
def test_bad_input_is_refused(x, weights, offsets, message):
    with pytest.raises(lt.LongtailError, match=message):
        tabulated(3)[1].pool(x, weights, offsets)


def test_the_core_stays_inside_its_arrays():
    origins, terms = np.array([np.nan, 5, -1, np.nan]), np.ones((4, 6, 2))
    x, out = np.array([[0.0], [np.inf], [np.nan]]), np.empty((3, 2))
    _core.tabulated.evaluate(origins, terms, [0, 4], 2**60, x, out, 1)
    for starts in ([0, 5], [2, 4], [4, 0], [0]):
        with pytest.raises(ValueError, match=r"pieces|each column"):
            _core.tabulated.evaluate(origins, terms, starts, 0, x, out, 1)
    for offsets in ([0, 4], [0, -1, 3], [1, 3]):
        pooled = np.empty((len(offsets) - 1, 1, 2))
        with pytest.raises(ValueError, match="offsets"):
            _core.tabulated.pool(origins, terms, 0, x.ravel(), np.array(offsets), x, pooled, 1)


def test_the_net_is_read_in_evaluation_mode_and_left_as_it_was():
    net = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.SiLU())
    before = copy.deepcopy(net.state_dict())
    with torch.inference_mode(), torch.autocast("cpu"):
        table = lt.tabulate(net, -1, 1)
    assert net.training
    assert all(one.requires_grad and one.grad is None for one in net.parameters())
    assert_close(net.state_dict(), before, atol=0, rtol=0)
    x = torch.linspace(-1, 1, 9)[:, None]
    assert_close(copy.deepcopy(table)(x), net.eval()(x), atol=1e-5, rtol=0)
    with pytest.raises(lt.LongtailError, match="cannot hold its knots"):
        table.half()(x)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_the_form_for_other_devices_is_the_cores(order):
    _, table = tabulated(3)
    x = torch.cat([points(table), torch.tensor([-7, 1e200, math.nan], dtype=torch.float64)])
    pieces = Pieces(table.origins, table.coefficients, order)
    assert_close(pieces.traceable(x), pieces.evaluate(x), atol=1e-11, rtol=1e-12, equal_nan=True)


@pytest.mark.slow
@pytest.mark.compiles
def test_a_model_with_a_table_compiles_and_exports():
    from longtail.exporting.graph import Graph
    from longtail.graph import compile as lt_compile
    from longtail.serving.sessions import OnnxSession

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = tabulated(3, torch.float32)[1], nn.Linear(3, 1)

        def forward(self, inputs):
            return (self.head(self.table(inputs[0])),)

    model, x = Model().eval(), 3 * torch.randn(9, 1)
    session = OnnxSession(Graph(model, {"x": x[:5]}, ["y"]).bind(model), ["y"])
    assert_close(torch.from_numpy(session.run({"x": x.numpy()})[0]), model((x,))[0])
    x.requires_grad_()
    assert_close(*(grad(one((x,))[0].sum(), x) for one in (lt_compile(model), model)))
