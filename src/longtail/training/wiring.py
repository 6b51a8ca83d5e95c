"""What each row and column of a network's weights stands for, so that it can follow its feature.

A network is fed by position. When features come, go or change places, the layers that touch
its inputs and outputs must be rearranged by name; the others carry over as they are.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, assert_never

import torch
from torch import Tensor

from longtail.data.features import Feature, Id, IdList, Number
from longtail.models.deepfm import DeepFMOptions
from longtail.models.dlrm import DLRMOptions
from longtail.training.config import RunConfig

_INPUTS, _OUTPUTS = 1, 0  # The axes of a linear layer's weight.


class Axis(NamedTuple):
    """The meaning of each position along one axis of a tensor."""

    number: int
    meanings: Sequence[Hashable]
    feeds_in: bool = False


class Rewiring:
    """Carries a network's tensors over between two resolved configs with the same layers."""

    def __init__(self, old: RunConfig, new: RunConfig) -> None:
        self._old, self._new = _axes(old), _axes(new)

    def additions(self, name: str) -> str | None:
        """In words, those of a tensor's inputs or outputs that have no earlier weights."""
        if name not in self._new:
            return None
        axis = self._new[name]
        count = len(set(axis.meanings) - set(self._old[name].meanings))
        side = "inputs" if axis.feeds_in else "outputs"
        return f"{count:,} of the {len(axis.meanings):,} {side} of {name}" if count else None

    def carry(self, name: str, old: Tensor, new: Tensor) -> Tensor:
        """`old` in the layout of `new`.

        A new input gets zero weights, so it starts without effect and is learned from there. New
        outputs stay as in `new`, and so does a layer all of whose inputs are new.
        """
        if name not in self._new:
            return old
        axis = self._new[name]
        before = {meaning: i for i, meaning in enumerate(self._old[name].meanings)}
        moves = [(i, before[each]) for i, each in enumerate(axis.meanings) if each in before]
        if not moves:
            return new
        targets, sources = torch.tensor(moves).T
        base = torch.zeros_like(new) if axis.feeds_in else new
        return base.index_copy(axis.number, targets, old.index_select(axis.number, sources))


def key_meaning(feature: Feature) -> Hashable:
    """Equal for two features if a key of one stands for the same thing in the other."""
    match feature:
        case Id() | IdList():
            return "ids"
        case Number():
            return feature.boundaries
    assert_never(feature)


def _axes(config: RunConfig) -> Mapping[str, Axis]:
    """By name in the network's state dict, the tensors that depend on features or labels."""
    vectors = [(n, key_meaning(f), config.tables.of(n).compact) for n, f in config.features.items()]
    numbers = [(n, f.mean, f.std) for n, f in config.features.items() if isinstance(f, Number)]
    labels, dim = config.data.labels, range(config.tables.dim)
    match config.model:
        case DeepFMOptions(hidden=hidden):
            return {
                "deep.0.weight": _inputs([*itertools.product(vectors, dim), *numbers]),
                "pair_weights": Axis(1, labels),
                **_head("deep", len(hidden), labels),
            }
        case DLRMOptions(top=top):
            x = "bottom" if numbers else "constant"
            every = [x, *vectors]
            pairs = [frozenset((u, v)) for i, u in enumerate(every) for v in every[:i]]
            return {
                "bottom.0.weight": _inputs(numbers),
                "top.0.weight": _inputs([*itertools.product([x] if numbers else [], dim), *pairs]),
                **_head("top", len(top), labels),
            }
    assert_never(config.model)


def _inputs(meanings: Sequence[Hashable]) -> Axis:
    return Axis(_INPUTS, meanings, feeds_in=True)


def _head(mlp: str, hidden_layers: int, labels: Sequence[str]) -> dict[str, Axis]:
    last = f"{mlp}.{4 * hidden_layers}"  # A hidden layer is four modules.
    return dict.fromkeys([f"{last}.weight", f"{last}.bias"], Axis(_OUTPUTS, labels))
