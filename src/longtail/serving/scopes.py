"""Says how often each feature of a request varies, and divides the networks' inputs by that."""

from collections.abc import Iterator, Sequence
from enum import IntFlag
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import NamedTuple

from longtail.bundle.layout import Layout, Numbers, Tensor, Vectors


class Scope(IntFlag):
    """What a value depends on. That of a value made from several is their union."""

    NONE = 0
    SHARED = 1
    ITEM = 2
    ROW = SHARED | ITEM


class Part(NamedTuple):
    """A tensor that is fed in place of some `places` of a flattened row, or of a whole tensor."""

    name: str
    tensor: Tensor
    scope: Scope
    places: Sequence[int] = ()


class Sharing(NamedTuple):
    """A kind of request: the tensors that it wants, and which features are not each row's own."""

    outputs: tuple[str, ...]
    shared: frozenset[str] = frozenset()
    item: frozenset[str] = frozenset()

    def scope_of(self, feature: str) -> Scope:
        if feature in self.shared:
            return Scope.SHARED
        return Scope.ITEM if feature in self.item else Scope.ROW

    def parts(self, layout: Layout) -> dict[str, list[Part]]:
        """Divides each tensor that the outputs need."""
        tensors = layout.tensors_for(self.outputs)
        return {name: list(self._divide(layout, name, one)) for name, one in tensors.items()}

    def _divide(self, layout: Layout, name: str, tensor: Tensor) -> Iterator[Part]:
        scopes = list(map(self.scope_of, tensor.features))
        if len(set(scopes)) == 1 or not is_divisible(tensor):
            yield Part(name, tensor, reduce(or_, scopes))
            return
        if isinstance(tensor, Vectors):
            field, widths = "lookups", [layout.dim_of(lookup) for lookup in tensor.lookups]
        else:
            field, widths = "features", [layout.spec.features[f].width for f in tensor.features]
        starts, members = [0, *accumulate(widths)], getattr(tensor, field)
        for scope in sorted(set(scopes)):
            chosen = [i for i, one in enumerate(scopes) if one == scope]
            places = [place for i in chosen for place in range(starts[i], starts[i + 1])]
            changes = {field: tuple(members[i] for i in chosen), "shape": (len(places),)}
            yield Part(f"{name}:{scope.name}", tensor.model_copy(update=changes), scope, places)


def is_divisible(tensor: Tensor) -> bool:
    """Whether each of its features fills some float32 numbers of a row, side by side."""
    return isinstance(tensor, Numbers) or (isinstance(tensor, Vectors) and not tensor.length)
