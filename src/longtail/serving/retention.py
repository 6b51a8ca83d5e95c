"""Decides which of a bundle's versions are deleted."""

import math
from collections.abc import Iterable, Mapping

from longtail.serving.bundle import BundleManifest

# The length of a period in seconds, and how many of the latest such periods keep a version.
PERIODS = ((600, 6), (3600, 24), (86_400, 7))
MOST_COPIES, LEAST_BYTES = 10, 2 << 30

Manifests = Mapping[int, BundleManifest]


def needless(manifests: Manifests) -> list[int]:
    """The versions to delete, children first.

    Exports stay, and so do the last two chains. Of the others, one stays from each period, as long
    as they take no more than `MOST_COPIES` full versions do, or `LEAST_BYTES`.
    """
    full = sorted(number for number, each in manifests.items() if each.parent is None)
    if len(full) < 3:
        return []
    stay = (n for n, each in manifests.items() if n >= full[-2] or each.origin.by == "export")
    kept = _with_ancestors(stay, manifests)
    aged = _by_age([each for number, each in manifests.items() if number < full[-2]])
    budget, now = max(MOST_COPIES * manifests[full[-1]].size, LEAST_BYTES), manifests[full[-1]].time
    aged = [each for each in aged if each.version not in kept]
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


def _by_age(older: list[BundleManifest]) -> list[BundleManifest]:
    """Each period's first full version, or else its first, oldest first."""
    chosen: dict[int, BundleManifest] = {}
    for seconds, count in PERIODS:
        firsts: dict[float, BundleManifest] = {}
        for each in sorted(older, key=lambda each: (each.parent is not None, each.version)):
            firsts.setdefault(each.time // seconds, each)
        chosen |= {firsts[period].version: firsts[period] for period in sorted(firsts)[-count:]}
    return [chosen[number] for number in sorted(chosen)]


def _least_missed(ages: list[float]) -> int:
    """The position of the age whose neighbours are closest by their ratio. The ends go last."""
    logs = [math.log(max(age, 1)) for age in ages]
    return min(range(1, len(ages) - 1), key=lambda i: logs[i - 1] - logs[i + 1], default=0)
