"""What the tests of whole runs share: a click log, and a signal at a chosen step."""

import contextlib
import itertools
import signal

import pyarrow.csv
import pytest

from longtail.data.simulate import ClickSimulator
from longtail.training.step.local import LocalBackend


def write_logs(folder, *, train, valid):
    """`train.csv` and `valid.csv`, with so many rows. Returns the folder."""
    simulator = ClickSimulator()
    for name, rows in [("train", train), ("valid", valid)]:
        pyarrow.csv.write_csv(simulator.draw(rows)[0], folder / f"{name}.csv")
    return folder


@contextlib.contextmanager
def signal_in_step(nth, number=signal.SIGTERM):
    """The process signals itself as the block's `nth` step begins, or with None never."""
    step, counter = LocalBackend.step, itertools.count(1)

    def signal_and_step(backend, batch, **options):
        if next(counter) == nth:
            signal.raise_signal(number)
        return step(backend, batch, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalBackend, "step", signal_and_step)
        yield
