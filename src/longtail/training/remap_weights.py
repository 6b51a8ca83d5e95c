"""Carries a network's weights over to other features or labels, by the names of their axes.

A network is fed by position. When features come, go or change places, the layers that touch its
inputs and outputs must be rearranged; the others carry over as they are. Each layer names its own
axes (see `models/layers.py`), so nothing here knows one model from another.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from longtail.models.base import Network
from longtail.models.layers import Axis, named_axes
from longtail.models.schema import Schema, Task


class WeightRemap:
    """Maps weights between two networks that were built with the same settings.

    Args:
        build: makes such a network for a schema.

    Attributes:
        unplaced: the tensors that depend on what has changed but do not name that axis, such as
            a plain `torch.nn.Linear` on the inputs. They cannot be carried over.
    """

    def __init__(self, old: Network, new: Network, build: Callable[[Schema], Network]) -> None:
        self._old, self._new = named_axes(old), named_axes(new)
        others = [old, *map(build, _enlarged(old.schema, new.schema))]
        shapes = self._unnamed_sizes(new)
        self.unplaced = {
            name
            for other in others
            for name, sizes in self._unnamed_sizes(other).items()
            if shapes.get(name, sizes) != sizes
        }

    def additions(self, name: str) -> list[str]:
        """Describes those of a tensor's inputs or outputs that have no earlier weights."""
        return [
            f"{count:,} of the {len(new.names):,} {'in' if new.feeds_in else 'out'}puts of {name}"
            for old, new in self._axes(name)
            if (count := len(set(new.names) - set(old.names)))
        ]

    def carry(self, name: str, old: Tensor, new: Tensor) -> Tensor:
        """Rearranges the tensor `old` into the layout of `new`.

        A new input gets zero weights, so it starts without effect and is learned from there. New
        outputs stay as in `new`, and so does a layer all of whose inputs are new.
        """
        carried, known, base = old, torch.ones_like(new, dtype=torch.bool), new
        for was, now in self._axes(name):
            before = {each: i for i, each in enumerate(was.names)}
            sources = torch.tensor([before.get(each, -1) for each in now.names], device=old.device)
            if (sources < 0).all():
                return new
            carried = carried.index_select(now.number, sources.clamp(min=0))
            along = [-1 if axis == now.number else 1 for axis in range(new.ndim)]
            found = (sources >= 0).view(along).to(new.device)
            known, base = known & found, base * found if now.feeds_in else base
        return carried.to(new.device).where(known, base)

    def _axes(self, name: str) -> list[tuple[Axis, Axis]]:
        return list(zip(self._old.get(name, ()), self._new.get(name, ()), strict=False))

    def _unnamed_sizes(self, net: Network) -> dict[str, dict[int, int]]:
        named = {name: {axis.number for axis in axes} for name, axes in self._new.items()}
        return {
            name: {i: size for i, size in enumerate(tensor.shape) if i not in named.get(name, ())}
            for name, tensor in net.state_dict().items()
        }


def _enlarged(old: Schema, new: Schema) -> list[Schema]:
    """Makes variants of `new`, each with one more of something that has changed.

    A tensor that grows with it depends on it. Equal shapes prove nothing by themselves: a feature
    may have taken the place of another.
    """
    more = "\0"
    variants = [
        (old.cells(old.fields) != new.cells(new.fields), {"fields": (*new.fields, more)}),
        (old.wide != new.wide, {"wide": (*new.wide, more)}),
        (old.number_cells() != new.number_cells(), {"numbers": (*new.numbers, more)}),
        (old.sequences != new.sequences, {"sequences": (*new.sequences, more)}),
        (old.labels != new.labels, {"tasks": (*new.tasks, Task(more))}),
    ]
    return [dataclasses.replace(new, **change) for changed, change in variants if changed]  # type: ignore[arg-type]
