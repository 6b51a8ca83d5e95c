"""What each fusion gains: a small module that has its pattern, compiled with it and without."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks import networks
from benchmarks.harness import interleave, print_table
from benchmarks.workloads import BATCH
from longtail.graph import Compiled
from longtail.models.layers import Dice, mlp

FLAT = networks.FEATURES * networks.DIM


class Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*self.parts, *inputs)


def _dots(v: Tensor) -> Tensor:
    return (v @ v.mT).flatten(1).index_select(1, _PAIRS)


def _siblings(a: nn.Module, b: nn.Module, g: nn.Module, h: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([a(x).relu(), b(x).relu(), g(x).softmax(1), h(x).softmax(1)], 1)


def _unit(linear: nn.Module, e: Tensor, q: Tensor) -> Tensor:
    return linear(torch.cat([e, q, e - q, e * q], 1))


def _mixture(weights: Tensor, *outputs: Tensor) -> Tensor:
    return (weights.unsqueeze(2) * torch.stack(outputs, 1)).sum(1)


_PAIRS = networks.DLRM().pairs
_LINEARS = [nn.Linear(FLAT, width) for width in (64, 64, 4, 4)]
# A fusion, what it is shown on, the module, and the shapes of its inputs.
CASES = [
    ("linear", "MLP 416-256-128", networks.mlp(FLAT, 256, 128), [(BATCH, FLAT)]),
    ("batch_norm", "linear 16-256, batch norm, ReLU", mlp(16, [256]), [(BATCH, 16)]),
    ("elementwise", "Dice of 256", Dice(256), [(BATCH, 256)]),
    ("pair_dots", "27 vectors of 16", Function(_dots), [(BATCH, 27, 16)]),
    (
        "fm",
        "26 vectors of 16",
        Function(lambda e: e.sum(1).square() - e.square().sum(1)),
        [(BATCH, 26, 16)],
    ),
    ("siblings", "416 to 64, 64, 4 and 4", Function(_siblings, *_LINEARS), [(BATCH, FLAT)]),
    ("difference", "DIN's unit on 32", Function(_unit, nn.Linear(128, 36)), [(25 * BATCH, 32)] * 2),
    ("mixture", "4 experts of 64", Function(_mixture), [(BATCH, 4), *[(BATCH, 64)] * 4]),
    (
        "select_constant",
        "416 columns",
        Function(lambda x: torch.where(x > 0, x, torch.zeros_like(x))),
        [(BATCH, FLAT)],
    ),
    (
        "split_concat",
        "26 pieces of 16, and 13",
        Function(lambda x, y: torch.cat([*x.split(16, 1), y], 1)),
        [(BATCH, FLAT), (BATCH, 13)],
    ),
    (
        "concat_cast",
        "416 and 13, to bfloat16",
        Function(lambda x, y: torch.cat([x, y], 1).bfloat16()),
        [(BATCH, FLAT), (BATCH, 13)],
    ),
    *(
        ("packed_weights", f"inference, {rows} rows", networks.mlp(FLAT, 400, 400), [(rows, FLAT)])
        for rows in (1, 32, BATCH)
    ),
]


def _step(net: nn.Module, inputs: list[Tensor], training: bool) -> Callable[[int], object]:
    if not training:
        return torch.no_grad()(lambda _: net(*inputs))
    grad, leaves = torch.randn_like(net(*inputs)), [*inputs, *net.parameters()]
    return lambda _: torch.autograd.grad(net(*inputs), leaves, grad)


def _rows() -> Iterator[list[str]]:
    for fusion, subject, module, shapes in CASES:
        training = fusion != "packed_weights"
        inputs = [torch.randn(shape, requires_grad=training) for shape in shapes]
        nets = {"eager": module, "without": Compiled(module, True, _without=[fusion])}
        nets["with"] = Compiled(module, True)
        steps = {name: _step(net, inputs, training) for name, net in nets.items()}
        interleave(steps, 1, 3)
        ms = interleave(steps, 6, 4)
        gain = f"{ms['without'] / ms['with']:.2f}"
        yield [f"`{fusion}`", subject, *(f"{time:.2f}" for time in ms.values()), gain]


def main() -> None:
    header = ["fusion", "on", "eager", "compiled without it", "with it", "gain"]
    print_table("Each fusion, forward and backward, ms", header, _rows())
