"""A small net for each numeric feature, from the number to a vector."""

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.nn.tabulated import tabulate
from longtail.table import checks

_WIDEST = 16_384

# Picks from a parameter, whose first axis is the features', those that are being embedded.
_Pick = Callable[[Tensor], Tensor]


class NumericEmbedding(nn.Module):
    """Maps (..., features) numbers, best of about unit scale, to (..., features, dim).

    Each feature has weights of its own. NaN gives NaN. The kinds, and the settings of each:

    - `mlp` (`hidden=(32, 32)`): linear layers, with tanh after each hidden one.
    - `periodic` (`frequencies=24, scale=0.1`): ReLU(Linear(cos 2πcx, sin 2πcx)), where the learned
      c start as normal with a deviation of `scale` (Gorishniy et al., 2022).
    - `autodis` (`buckets=32, temperature=1.0`): with h = LeakyReLU(wx), the mean of a learned
      vector for each bucket, weighted by softmax((Wh + h) / temperature) (Guo et al., 2021).
    """

    def __init__(self, features: int, dim: int, kind: str = "mlp", **settings: Any) -> None:
        super().__init__()
        self.features = checks.integer("features", features, 1, 1 << 20)
        self.dim, self.kind = checks.integer("dim", dim, 1, _WIDEST), kind
        if not isinstance(kind, str) or kind not in _KINDS:
            raise InvalidValueError(f"kind must be one of {', '.join(_KINDS)}, not {kind!r}")
        known = list(inspect.signature(_KINDS[kind]).parameters)[2:]
        if unknown := [name for name in settings if name not in known]:
            raise InvalidTypeError(
                f"the kind {kind!r} has no setting {unknown[0]!r}; it takes {', '.join(known)}"
            )
        self.net = _KINDS[kind](self.features, self.dim, **settings)

    def forward(self, x: Tensor) -> Tensor:
        """(..., features) to (..., features, dim)."""
        _check(x, self.features)
        vectors = self._finish(self._smooth(x.reshape(-1, self.features)))
        return vectors.reshape(*x.shape, self.dim)

    def tabulate(self, low: float, high: float, tolerance: float = 1e-5) -> nn.Module:
        """A module that stands in for this one as it is now, by `lt.tabulate` of each feature."""
        nets = map(self._alone, range(self.features))
        return _Tables([tabulate(net, low, high, tolerance) for net in nets], self._finish)

    def extra_repr(self) -> str:
        return f"{self.features}, {self.dim}, kind={self.kind!r}"

    def _smooth(self, x: Tensor, places: Tensor | None = None) -> Tensor:
        """All before `_finish`: (B, f) to (B, f, dim), for the f features at `places`, or all."""
        pick: _Pick = (lambda p: p) if places is None else (lambda p: p.index_select(0, places))
        vectors: Tensor = self.net(x.T.unsqueeze(2), pick)
        return vectors.transpose(0, 1)

    @property
    def _finish(self) -> _Pick:
        """A last ReLU is left out of tables, in which each of its kinks would take many pieces."""
        return torch.relu if self.kind == "periodic" else _unchanged

    def _alone(self, feature: int) -> nn.Module:
        """A copy of one feature's `_smooth`."""
        own = {
            id(p): nn.Parameter(p.detach()[feature : feature + 1].clone())
            for p in self.parameters()
        }
        return _Alone(copy.deepcopy(self.net, own))


class _Linear(nn.Module):
    """(F, B, inputs) to (F, B, outputs), initialised as torch's."""

    def __init__(self, features: int, inputs: int, outputs: int, *, bias: bool = True) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(features, inputs, outputs).uniform_(-bound, bound))
        shift = torch.empty(features, 1, outputs).uniform_(-bound, bound)
        self.bias = nn.Parameter(shift) if bias else None

    def forward(self, x: Tensor, pick: _Pick) -> Tensor:
        weight = pick(self.weight)
        y = x * weight if weight.shape[1] == 1 else x @ weight
        return y if self.bias is None else y + pick(self.bias)


class _MLP(nn.Module):
    def __init__(self, features: int, dim: int, hidden: Sequence[int] = (32, 32)) -> None:
        super().__init__()
        if not isinstance(hidden, list | tuple) or not hidden:
            raise InvalidTypeError(f"hidden must be a list of widths, not {hidden!r}")
        widths = [1, *(checks.integer("a hidden width", one, 1, _WIDEST) for one in hidden), dim]
        self.layers = nn.ModuleList(_Linear(features, *pair) for pair in itertools.pairwise(widths))

    def forward(self, x: Tensor, pick: _Pick) -> Tensor:
        for number, layer in enumerate(self.layers):
            x = layer(x.tanh() if number else x, pick)
        return x


class _Periodic(nn.Module):
    def __init__(self, features: int, dim: int, frequencies: int = 24, scale: float = 0.1) -> None:
        super().__init__()
        count = checks.integer("frequencies", frequencies, 1, _WIDEST)
        scale = checks.number("scale", scale, above=0)
        self.frequencies = nn.Parameter(scale * torch.randn(features, 1, count))
        self.linear = _Linear(features, 2 * count, dim)

    def forward(self, x: Tensor, pick: _Pick) -> Tensor:
        angles = x * (2 * math.pi * pick(self.frequencies))
        vectors: Tensor = self.linear(torch.cat([angles.cos(), angles.sin()], 2), pick)
        return vectors


class _AutoDis(nn.Module):
    def __init__(
        self, features: int, dim: int, buckets: int = 32, temperature: float = 1.0
    ) -> None:
        super().__init__()
        buckets = checks.integer("buckets", buckets, 2, _WIDEST)
        self._temperature = checks.number("temperature", temperature, above=0)
        self.spread = _Linear(features, 1, buckets, bias=False)
        self.mix = _Linear(features, buckets, buckets, bias=False)
        self.vectors = nn.Parameter(torch.randn(features, buckets, dim))

    def forward(self, x: Tensor, pick: _Pick) -> Tensor:
        h = leaky_relu(self.spread(x, pick))
        shares = torch.softmax((self.mix(h, pick) + h) / self._temperature, 2)
        return shares @ pick(self.vectors)


_KINDS: dict[str, Callable[..., nn.Module]] = {
    "mlp": _MLP,
    "periodic": _Periodic,
    "autodis": _AutoDis,
}


class _Alone(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        vectors: Tensor = self.net(x.unsqueeze(0), _unchanged)
        return vectors[0]


class _Tables(nn.Module):
    def __init__(self, tables: Sequence[nn.Module], finish: _Pick) -> None:
        super().__init__()
        self.tables, self._finish = nn.ModuleList(tables), finish

    def forward(self, x: Tensor) -> Tensor:
        _check(x, len(self.tables))
        columns = zip(self.tables, x.unsqueeze(-1).unbind(-2), strict=True)
        vectors = torch.stack([table(column.reshape(-1)) for table, column in columns], 1)
        return self._finish(vectors).view(*x.shape, vectors.shape[2])


def _unchanged(x: Tensor) -> Tensor:
    return x


def _check(x: Tensor, features: int) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise InvalidTypeError(f"the numbers must be a tensor of floats, not {found}")
    if x.shape[-1:] != (features,):
        raise InvalidValueError(
            f"the numbers have shape {tuple(x.shape)}; it must end in {features}, one a feature"
        )
