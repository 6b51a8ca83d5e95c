"""Where in one arena each buffer goes."""

from collections.abc import Sequence
from dataclasses import dataclass

from longtail.graph.liveness import Buffer

ALIGNMENT = 64  # As torch's own. A library may round differently at another alignment.


@dataclass(frozen=True)
class Plan:
    """Serves every call in which each buffer fits its capacity. Escaping buffers have no offset."""

    capacities: Sequence[int]
    offsets: Sequence[int]
    size: int


def plan(buffers: Sequence[Buffer], capacities: Sequence[int]) -> Plan:
    """The largest first, each in the lowest gap left by those that are alive at the same time."""
    spans = [-(-capacity // ALIGNMENT) * ALIGNMENT for capacity in capacities]
    offsets, size = [0] * len(buffers), 0
    placed: list[Buffer] = []
    for new in sorted((b for b in buffers if not b.escapes), key=lambda b: -spans[b.number]):
        alive = (b.number for b in placed if b.born <= new.dies and new.born <= b.dies)
        start = 0
        for other in sorted(alive, key=offsets.__getitem__):
            if offsets[other] - start >= spans[new.number]:
                break
            start = max(start, offsets[other] + spans[other])
        offsets[new.number], size = start, max(size, start + spans[new.number])
        placed.append(new)
    return Plan(list(capacities), offsets, size)
