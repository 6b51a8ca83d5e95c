"""`metrics.jsonl`: a line for each stretch of training and for each validation."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

from longtail.training import board
from longtail.training.folder import RunFolder
from longtail.training.journal import Journal
from longtail.training.report.curves import Curves
from longtail.training.state import TrainerState

_FILE = "metrics.jsonl"


class NoHistory:
    """That of a rank other than the leader."""

    curves = None

    def add(self, kind: str, **facts: Any) -> None:
        pass

    def sync(self) -> None:
        pass


class History:
    """A checkpoint records the file's length, and resuming cuts it back to that.

    So the lines of steps that are trained again are not there twice.

    Attributes:
        curves: a selection of the lines, for the report.
    """

    def __init__(self, folder: RunFolder, state: TrainerState, *, tensorboard: bool) -> None:
        self._folder, self._state = folder, state
        with folder.writing():
            self._journal = Journal(folder.files, _FILE, keep=state.history_bytes)
            wanted = tensorboard and board.installed()
            self._board = board.Board(folder.files, state.step) if wanted else None
            self.curves = Curves(self._lines())

    def add(self, kind: str, **facts: Any) -> None:
        """A line about the present step."""
        state = self._state
        line = {
            "format_version": 1,
            "kind": kind,
            "step": state.step,
            "epoch": state.position.epoch,
            "samples": state.samples,
            "time": round(time.time(), 3),
            **facts,
        }
        self.curves.add(line)
        with self._folder.writing():
            self._journal.add(json.dumps(line, allow_nan=False).encode() + b"\n")
            if self._board:
                self._board.add(line)

    def sync(self) -> None:
        """Make the lines so far durable, and note them in the state. Call it before a save."""
        with self._folder.writing():
            self._journal.sync()
            if self._board:
                self._board.sync()
        self._state.history_bytes = self._journal.length

    def _lines(self) -> Iterator[dict[str, Any]]:
        """From the first. One that an edit has spoiled is passed over."""
        for text in self._journal.lines():
            with contextlib.suppress(ValueError):
                if isinstance(line := json.loads(text), dict) and {"kind", "step"} <= line.keys():
                    yield line
