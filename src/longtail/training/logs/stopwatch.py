"""Measures where a run's time goes."""

import time


class Stopwatch:
    """Divides the time between calls among named phases.

    Attributes:
        totals: seconds by phase.
    """

    def __init__(self) -> None:
        self.totals: dict[str, float] = {}
        self._last = time.perf_counter()

    def restart(self, totals: dict[str, float]) -> None:
        """From now on, add to `totals`."""
        self.totals, self._last = totals, time.perf_counter()

    def lap(self, phase: str) -> None:
        """Count the time since the last call towards `phase`."""
        now = time.perf_counter()
        self.totals[phase] = self.totals.get(phase, 0.0) + now - self._last
        self._last = now
