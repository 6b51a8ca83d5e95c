"""The rule that ends training."""

import enum
from dataclasses import dataclass


class Verdict(enum.Enum):
    """What to do after a validation. The value is how the log puts it."""

    KEEP = "best so far"
    WAIT = ""
    CUT = "back to the best, with lower learning rates"
    STOP = "no more gain: stopping"


@dataclass(kw_only=True)
class EarlyStopping:
    """After `patience` checks without a gain, cut the rates; after `max_cuts` of those, stop."""

    patience: int
    max_cuts: int
    best: float | None = None
    waited: int = 0
    cuts: int = 0

    def judge(self, score: float) -> Verdict:
        """Take note of a validation score; higher is better."""
        if self.best is None or score > self.best:
            self.best, self.waited = score, 0
            return Verdict.KEEP
        self.waited += 1
        if self.waited < self.patience:
            return Verdict.WAIT
        if self.cuts == self.max_cuts:
            return Verdict.STOP
        self.cuts, self.waited = self.cuts + 1, 0
        return Verdict.CUT
