"""Decides which of a bundle's versions are deleted."""

import itertools
import math
from collections.abc import Iterable, Mapping

from longtail.bundle.directory import BundleManifest

# The length of a period in seconds, and how many of the latest such periods keep a version.
PERIODS = ((600, 6), (3600, 24), (86_400, 7))
RESTARTS = 6
MOST_COPIES, LEAST_BYTES = 10, 2 << 30

Manifests = Mapping[int, BundleManifest]


def needless(manifests: Manifests) -> list[int]:
    """The versions to delete, children first.

    Exports stay, and so do the last two chains. Of the others, one stays from each period and from
    before each of the latest restarts, as long as they take no more than `MOST_COPIES` full
    versions do, or `LEAST_BYTES`.
    """
    full = sorted(number for number, each in manifests.items() if each.parent is None)
    if len(full) < 3:
        return []
    stay = (n for n, each in manifests.items() if n >= full[-2] or each.origin.by == "export")
    kept = _with_ancestors(stay, manifests)
    older = [manifests[number] for number in sorted(manifests) if number < full[-2]]
    chosen = _by_age(older) | _before_restarts([*older, manifests[full[-2]]])
    budget, now = max(MOST_COPIES * manifests[full[-1]].size, LEAST_BYTES), manifests[full[-1]].time
    aged = [manifests[number] for number in sorted(chosen - kept)]
    while True:
        extra = _with_ancestors((each.version for each in aged), manifests) - kept
        if sum(manifests[number].size for number in extra) <= budget:
            return sorted(manifests.keys() - kept - extra, reverse=True)
        del aged[_least_missed([now - each.time for each in aged])]


def _with_ancestors(numbers: Iterable[int], manifests: Manifests) -> set[int]:
    found = set(numbers)
    for number in sorted(manifests, reverse=True):
        if number in found and (parent := manifests[number].parent):
            found.add(parent.version)
    return found & manifests.keys()


def _by_age(older: list[BundleManifest]) -> set[int]:
    """Each period's first full version, or else its first."""
    chosen = set()
    for seconds, count in PERIODS:
        firsts: dict[float, int] = {}
        for each in sorted(older, key=lambda each: each.parent is not None):
            firsts.setdefault(each.time // seconds, each.version)
        chosen |= {firsts[period] for period in sorted(firsts)[-count:]}
    return chosen


def _before_restarts(older: list[BundleManifest]) -> set[int]:
    """The last that each process published, since a restart is a first answer to a fault."""
    last = {
        each.origin.step: each.version
        for each, following in itertools.pairwise(older)
        if not following.parent and not following.shortcut
    }
    return set(sorted(last.values())[-RESTARTS:])


def _least_missed(ages: list[float]) -> int:
    """The position of the age whose neighbours are closest by their ratio. The ends go last."""
    logs = [math.log(max(age, 1)) for age in ages]
    return min(range(1, len(ages) - 1), key=lambda i: logs[i - 1] - logs[i + 1], default=0)
