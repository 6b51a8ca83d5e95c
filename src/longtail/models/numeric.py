"""Puts a net for each number before any network, which then sees vectors in their place."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from longtail.errors import InvalidValueError
from longtail.models.base import NetOptions, Network
from longtail.models.layers import name_axis
from longtail.models.schema import Inputs, Schema


def build_network(options: NetOptions, schema: Schema) -> Network:
    """Builds the network of resolved options, behind the numbers' nets if they ask for any."""
    net = Embedded(options, schema) if options.numbers else options.build(schema)
    net._start_at({task.name: task.rate for task in schema.tasks if task.rate})
    return net


class Embedded(Network):
    """A network, `inner`, behind a small net for each number.

    `inner` gets as its `numbers` each number's vector, and then the cells of vector features.

    Attributes:
        embedded: the features that have a net, in order.
        clip: the bound on the nets' inputs.
    """

    def __init__(self, options: NetOptions, schema: Schema) -> None:
        super().__init__(schema)
        assert options.numbers
        meanings = schema._number_meanings  # Of a vector feature, that is just its size.
        self.embedded = [name for name in schema.numbers if not isinstance(meanings.get(name), int)]
        if not self.embedded:
            raise InvalidValueError(
                "model.numbers gives each number a net, and no feature is a normalised number; "
                "remove it, or set features.COL.kind='number'"
            )
        self.clip, self.numeric = options.numbers.clip, options.numbers.build(len(self.embedded))
        names = [(name, meanings.get(name)) for name in self.embedded]
        name_axis(self.numeric, dict(self.numeric.named_parameters()), 0, names)
        cells = [name for name in self.embedded for _ in range(self.numeric.dim)]
        cells += [name for name in schema.numbers if name not in self.embedded]
        self.inner = options.build(dataclasses.replace(schema, numbers=tuple(cells)))
        self._sides = {side: _Tower(self, side) for side in self.inner._towers}

    @property
    def _towers(self) -> Mapping[str, Any]:
        return self._sides

    def _start_at(self, rates: Mapping[str, float]) -> None:
        self.inner._start_at(rates)

    def forward(self, inputs: Inputs) -> Any:
        return self.inner(self.widened(inputs))

    def loss(self, outputs: Any, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        return self.inner.loss(outputs, labels, weights)

    def _logits(self, outputs: Any) -> Tensor:
        return self.inner._logits(outputs)

    def _activate(self, logits: Tensor) -> Tensor:
        return self.inner._activate(logits)

    def match(self, user: Tensor, item: Tensor) -> Tensor:
        """Scores two towers' vectors with `inner`'s `match`."""
        inner: Any = self.inner
        logits: Tensor = inner.match(user, item)
        return logits

    def widened(self, inputs: Inputs) -> Inputs:
        """Returns the inputs for `inner`, with each number replaced by its vector."""
        return inputs._replace(numbers=self.widen(inputs.numbers, self.schema.numbers))

    def widen(self, numbers: Tensor, columns: Sequence[str]) -> Tensor:
        """Replaces some features' numbers with vectors. `columns` names each one's feature."""
        others = [name for name in columns if name not in self.embedded]
        if len(others) == len(columns):
            return numbers
        x = _pick(numbers, columns, self.embedded).clamp(-self.clip, self.clip)
        own = _places(self.embedded, columns, numbers)
        vectors = self.numeric._finish(self.numeric._smooth(x, own)).flatten(1).to(numbers.dtype)
        return torch.cat([vectors, _pick(numbers, columns, others)], 1) if others else vectors


class _Tower:
    """One of `inner`'s towers, fed with the numbers themselves."""

    def __init__(self, net: Embedded, side: str) -> None:
        self._net, self._tower = net, net.inner._towers[side]
        self.features, self.fields = self._tower.features, self._tower.fields
        self.numbers = [i for i, name in enumerate(net.schema.numbers) if name in self.features]

    def __call__(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        columns = [self._net.schema.numbers[i] for i in self.numbers]
        vectors: Tensor = self._tower(embeddings, self._net.widen(numbers, columns))
        return vectors

    def read(self, inputs: Inputs) -> Tensor:
        return self._tower.read(self._net.widened(inputs))


def _places(names: Sequence[str], wanted: Collection[str], beside: Tensor) -> Tensor | None:
    """Finds the positions of the wanted names. None stands for all of them."""
    places = [i for i, name in enumerate(names) if name in wanted]
    return None if len(places) == len(names) else torch.tensor(places, device=beside.device)


def _pick(numbers: Tensor, columns: Sequence[str], wanted: Collection[str]) -> Tensor:
    places = _places(columns, wanted, numbers)
    return numbers if places is None else numbers.index_select(1, places)
