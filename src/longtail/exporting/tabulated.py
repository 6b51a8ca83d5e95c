"""Cuts a run's model again, after the numbers' nets, which become tables of polynomials."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from longtail.bundle.layout import NetworkSpec, Numbers
from longtail.errors import InvalidValueError
from longtail.exporting.exporter import Cut, Finished
from longtail.models.numeric import Embedded
from longtail.nn.tabulated.fitting import fit
from longtail.serving import sessions
from longtail.serving.feeding import Columns, Tensors

_TOLERANCE = 1e-5


class NumberTables:
    """A table for each number's net, as its weights are now."""

    def __init__(self, net: nn.Module) -> None:
        if not isinstance(net, Embedded):
            raise InvalidValueError(
                "--tabulate compresses the nets of a run's numbers, and this run has none; export "
                "without it, or train with --set model.numbers.kind=mlp"
            )
        self.net, self._error = net, 0.0
        self._tables = {name: self._fit(i, name) for i, name in enumerate(net.embedded)}

    def describe(self) -> str:
        pieces = sum(len(origins) - 2 for origins, _ in self._tables.values())
        return f"{len(self._tables):,} nets as {pieces:,} polynomials, within {self._error:.1e}"

    def file(self, features: Sequence[str]) -> bytes:
        return sessions.encode(*zip(*(self._tables[name] for name in features), strict=True))

    def _fit(self, place: int, name: str) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        alone, clip = self.net.numeric._alone(place), self.net.clip
        try:
            pieces, errors = fit(alone, -clip, clip, _TOLERANCE, derivatives=False)
        except InvalidValueError as error:
            cause = str(error).partition("; ")[0]
            raise InvalidValueError(f"{name!r}: {cause}; export without --tabulate") from None
        pieces.coefficients[[0, -1], 1] = 0  # Level tails do the clipping.
        self._error = max(self._error, errors.value)
        return pieces.origins.numpy(), pieces.coefficients.numpy()


class TabulatedCut(Cut):
    """A cut that puts the numbers' tables before each network of `whole` that reads them."""

    def __init__(self, whole: Cut, numbers: NumberTables) -> None:
        self.model, self.tables = whole.model, whole.tables
        self._whole, self._numbers = whole, numbers
        self._splits = [_split(network, numbers.net) for network in whole.layout.networks]
        networks = tuple(network for split in self._splits for network in split)
        self.layout = whole.layout.model_copy(update={"networks": networks})

    def modules(self) -> Sequence[nn.Module]:
        modules: list[nn.Module] = []
        parts: Sequence[Any] = self._whole.modules()
        for part, was, now in zip(parts, self._whole.layout.networks, self._splits, strict=True):
            part.net = part.net.inner
            if len(now) == 1:
                modules.append(part)
            else:
                modules += [
                    _TabulatedPart(now[0], self._numbers),
                    _Rest(part, was, now[1], self._numbers),
                ]
        return modules

    def probe(self, rows: int, longest: int) -> Columns:
        return self._whole.probe(rows, longest)

    def eager(self, columns: Columns) -> Tensors:
        return self._whole.eager(columns)


def _split(network: NetworkSpec, net: Embedded) -> list[NetworkSpec]:
    for name, tensor in network.tensors.items():
        if isinstance(tensor, Numbers) and set(tensor.features) & set(net.embedded):
            own = tuple(one for one in tensor.features if one in net.embedded)
            others = tuple(one for one in tensor.features if one not in own)
            raw, gives = Numbers(features=own, shape=(len(own),)), (_embedded(name),)
            tables = NetworkSpec(kind="polynomials", tensors={f"{name}_to_embed": raw}, gives=gives)
            rest = {key: one for key, one in network.tensors.items() if key != name}
            if others:
                rest[name] = Numbers(features=others, shape=(tensor.shape[0] - len(own),))
            takes = (*network.takes, *gives)
            return [tables, NetworkSpec(tensors=rest, takes=takes, gives=network.gives)]
    return [network]


def _embedded(name: str) -> str:
    return f"{name}_embedded"


class _TabulatedPart(Finished):
    def __init__(self, network: NetworkSpec, numbers: NumberTables) -> None:
        (tensor,) = network.tensors.values()
        super().__init__(list(network.tensors), numbers.file(tensor.features))

    def forward(self, inputs: tuple[Tensor]) -> tuple[Tensor]:
        (out,) = sessions.Polynomials(self.file).run({"": inputs[0].numpy()})
        return (torch.from_numpy(out),)


class _Rest(nn.Module):
    """Feeds a part of the inner network, which was `was`, from the inputs of `now`."""

    def __init__(
        self, part: nn.Module, was: NetworkSpec, now: NetworkSpec, numbers: NumberTables
    ) -> None:
        super().__init__()
        self.part, self._finish = part, numbers.net.numeric._finish
        self._wanted, self._given = [*was.tensors, *was.takes], [*now.tensors, *now.takes]
        (self._name,) = (name for name in was.tensors if _embedded(name) in now.takes)

    def forward(self, inputs: tuple[Tensor, ...]) -> Any:
        tensors, name = dict(zip(self._given, inputs, strict=True)), self._name
        vectors = self._finish(tensors[_embedded(name)])
        tensors[name] = torch.cat([vectors, tensors[name]], 1) if name in tensors else vectors
        return self.part(tuple(tensors[name] for name in self._wanted))
