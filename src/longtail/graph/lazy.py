"""Tensors that are laid out only if something reads them, since fused layers need less."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longtail.torch_internals import pytree


class Part(NamedTuple):
    """Some rows of a tensor, which are `wrap(source[place])`."""

    source: Tensor
    place: slice | Tensor
    wrap: Callable[[Tensor], Tensor] = lambda rows: rows


class Lazy(Tensor):
    """Stands for `made` in any of torch's functions."""

    make: Callable[[], Tensor]

    @functools.cached_property
    def made(self) -> Tensor:
        return self.make()

    def part(self, rows: slice) -> Part:
        """Cuts out some rows, with nothing laid out if it can."""
        return Part(self.made, rows)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(made, (args, kwargs or {}))
        return func(*args, **kwargs)


def made(x: Any) -> Any:
    """Returns the plain tensor that `x` stands for, or else `x`."""
    return x.made if isinstance(x, Lazy) else x


class Padded(Lazy):
    """Stands for (B, L, D) sequences, with zeros after each row's events."""

    events: Tensor
    lengths: Tensor
    longest: int

    @staticmethod
    def of(events: Tensor, lengths: Tensor, longest: int) -> "Padded":
        """Wraps the (N, D) events of all the rows, end to end."""

        def make() -> Tensor:
            places = (torch.arange(longest) < lengths.unsqueeze(1)).flatten().nonzero().squeeze(1)
            padded = events.new_zeros(len(lengths) * longest, events.shape[1])
            return padded.index_copy_(0, places, events).view(len(lengths), longest, -1)

        lazy = torch.empty(0).as_subclass(Padded)
        lazy.events, lazy.lengths, lazy.longest, lazy.make = events, lengths, longest, make
        return lazy

    def part(self, rows: slice) -> Part:
        own = slice(*(int(self.lengths[:end].sum()) for end in (rows.start, rows.stop)))
        wrap = functools.partial(Padded.of, lengths=self.lengths[rows], longest=self.longest)
        return Part(self.events, own, wrap)


def longest_of(sequences: Tensor) -> int:
    """Returns the L of (B, L, D) sequences."""
    return sequences.longest if isinstance(sequences, Padded) else sequences.shape[1]


def events_at(sequences: Tensor, places: Tensor) -> Tensor:
    """Picks from the B * L positions of some sequences. `places` rise, and include every event."""
    if isinstance(sequences, Padded) and len(sequences.events) == len(places):
        return sequences.events
    return sequences.flatten(0, 1).index_select(0, places)
