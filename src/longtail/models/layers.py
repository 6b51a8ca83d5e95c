"""The layers that the models are made of.

Where a layer's inputs or outputs depend on the features or the labels, it is given their names in
place of a width. A warm start then moves each weight to wherever its feature is today.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote

import torch
from torch import Tensor, nn

from longtail.table import checks

NORM_MOMENTUM = 0.1  # Once batch norm's running statistics have settled.
Size = int | Sequence[Hashable]
"""A width, or a name for each position."""

_AXES = "_named_axes"


class Axis(NamedTuple):
    """The names along one axis of a tensor, and whether a zero there makes that input idle."""

    number: int
    names: Sequence[Hashable]
    feeds_in: bool


def name_axis(
    module: nn.Module, tensors: Iterable[str], number: int, size: Size, *, feeds_in: bool = False
) -> None:
    """Record the names along axis `number` of these parameters or buffers of `module`."""
    if not isinstance(size, int):
        for tensor in tensors:
            axes = vars(module).setdefault(_AXES, {}).setdefault(tensor, [])
            axes.append(Axis(number, size, feeds_in))


def named_axes(net: nn.Module) -> dict[str, list[Axis]]:
    """Collects all that `name_axis` has recorded, by name in the state dict."""
    return {
        f"{path}.{tensor}" if path else tensor: axes
        for path, module in net.named_modules()
        for tensor, axes in vars(module).get(_AXES, {}).items()
    }


def width(size: Size) -> int:
    """Counts the positions of a size."""
    return size if isinstance(size, int) else len(size)


class Linear(nn.Linear):
    """A `torch.nn.Linear` whose inputs or outputs may be a list of names, such as `schema.flat`."""

    def __init__(self, inputs: Size, outputs: Size, bias: bool = True) -> None:
        super().__init__(width(inputs), width(outputs), bias)
        name_axis(self, ["weight"], 1, inputs, feeds_in=True)
        name_axis(self, ["weight", "bias"], 0, outputs)


class BatchNorm(nn.BatchNorm1d):
    """A `torch.nn.BatchNorm1d` over named columns."""

    def __init__(self, columns: Size) -> None:
        super().__init__(width(columns))
        name_axis(self, ["weight", "bias", "running_mean", "running_var"], 0, columns)


class Dropout(nn.Module):
    """A faster `torch.nn.Dropout`, which takes four decisions from each random word.

    On a CPU, torch draws a number for each element on one thread, which takes about a quarter of
    the time of a small network's step. Here `p` is rounded down to a multiple of 2^-16.
    """

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = checks.number("dropout", p, at_least=0, below=1)
        self._dropped = int(self.p * 2**16)

    def forward(self, x: Tensor) -> Tensor:
        """In training, zero each element with probability `p`, and keep the expected value."""
        if not self.training or not self._dropped:
            return x
        keep = self._draws(x.numel(), x.device).view(x.shape) >= self._lowest_kept
        return x * keep.to(x.dtype).mul_(self._gain)

    @property
    def _lowest_kept(self) -> int:
        return self._dropped - 2**15

    @property
    def _gain(self) -> float:
        return 2**16 / (2**16 - self._dropped)

    @staticmethod
    def _draws(count: int, device: torch.device) -> Tensor:
        """This many random int16s."""
        words = torch.randint(-(2**63), 2**63 - 1, ((count + 3) // 4,), device=device)
        return words.view(torch.int16)[:count]


class Dice(nn.Module):
    """p x + (1 - p) alpha x, where p = sigmoid(x standardised over the batch), from DIN's paper."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(width, eps=1e-8, affine=False)
        self.alpha = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        p: Tensor = self.norm(x).sigmoid()
        # torch 2.11 cannot export a number minus a parameter.
        return x * (self.alpha + p * (-self.alpha + 1))


class PairProducts(nn.Module):
    """The factorisation machine's term: (B, F, D) gives (B, D), sum_{i<j} e_i * e_j."""

    def forward(self, e: Tensor) -> Tensor:
        return 0.5 * (e.sum(1).square() - (e * e).sum(1))


class Sum(nn.Module):
    """Sums (B, F, D) embeddings and a linear map of (B, N) numbers, as (B, D)."""

    def __init__(self, numbers: Size, dim: int) -> None:
        super().__init__()
        self.numbers = Linear(numbers, dim, bias=False) if numbers else None
        if self.numbers:
            nn.init.zeros_(self.numbers.weight)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        vectors = embeddings.sum(1)
        return vectors + self.numbers(numbers) if self.numbers else vectors


def mlp(
    inputs: Size, hidden: Sequence[int], outputs: Size | None = None, *, dropout: float = 0.0
) -> nn.Sequential:
    """Builds an MLP: linear, batch norm, ReLU and dropout for each width, then to `outputs`."""
    return mlp_with(lambda _: nn.ReLU(), inputs, hidden, outputs, dropout)


def mlp_with(
    activation: Callable[[int], nn.Module],
    inputs: Size,
    hidden: Sequence[int],
    outputs: Size | None,
    dropout: float,
) -> nn.Sequential:
    """Builds an MLP as `mlp` does, with an activation that is made from each layer's width."""
    sizes: list[Size] = [inputs, *hidden]
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(sizes):
        linear = Linear(before, after, bias=False)  # Batch norm would cancel a bias.
        layers += [linear, nn.BatchNorm1d(width(after)), activation(width(after)), Dropout(dropout)]
    if outputs is not None:
        layers.append(Linear(sizes[-1], outputs))
    return nn.Sequential(*layers)


class ByName(nn.Module):
    """A list of modules, each stored under the name of its label or feature and not its place."""

    def __init__(self, modules: Iterable[tuple[Hashable, nn.Module]]) -> None:
        super().__init__()
        for name, module in modules:
            self.add_module("of_" + quote(str(name), safe="").replace(".", "%2E"), module)

    def __iter__(self) -> Iterator[nn.Module]:
        return self.children()
