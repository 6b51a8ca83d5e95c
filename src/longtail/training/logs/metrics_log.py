"""Writes `metrics.jsonl` and TensorBoard's events: a line for each validation and stretch."""

import contextlib
import importlib.util
import json
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

from longtail import files
from longtail.checkpoint.files import Folder, RemoteFolder
from longtail.run.folder import RunFolder
from longtail.run.state import TrainerState

Point = tuple[float, float]

_MOST_LINES = 400
_FOLDER = "tensorboard"
_FILE = "metrics.jsonl"


class Curves:
    """An even selection of the log's lines of each kind, the last one always among them."""

    def __init__(self, lines: Iterable[dict[str, Any]] = ()) -> None:
        self._kept: dict[str, list[dict[str, Any]]] = {}
        self._last: dict[str, dict[str, Any]] = {}
        self._counts: dict[str, int] = {}
        for line in lines:
            self.add(line)

    def add(self, line: dict[str, Any]) -> None:
        """Take the log's next line, and keep it if it falls in the selection."""
        kind = line["kind"]
        kept, count = self._kept.setdefault(kind, []), self._counts.get(kind, 0)
        stride = 1 << (count // _MOST_LINES).bit_length()
        if count % stride == 0:
            if len(kept) == _MOST_LINES:
                del kept[1::2]
            kept.append(line)
        self._last[kind], self._counts[kind] = line, count + 1

    def of(self, kind: str, *path: str) -> list[Point]:
        """Return (step, number at `path`) for each line of one kind that has such a number."""
        lines = self._kept.get(kind, [])
        if lines and lines[-1] is not self._last[kind]:
            lines = [*lines, self._last[kind]]
        found = ((line["step"], _at(line, path)) for line in lines)
        return [(step, value) for step, value in found if isinstance(value, int | float)]


def _at(value: Any, path: Iterable[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


class AppendOnlyFile:
    """A file that only grows. On a disk each `add` is written; in an object store, only at `sync`.

    Attributes:
        length: its bytes, written or not.
    """

    def __init__(self, folder: Folder, name: str, keep: int = 0) -> None:
        """Opens the file, and cuts it back to the whole lines among its first `keep` bytes."""
        self._folder, self._name, self._path = folder, name, folder.where(name)
        self._remote = isinstance(folder, RemoteFolder)
        self._held = bytearray()  # All of a remote file.
        self.length = 0
        for line in self._stored_lines() if folder.exists(name) else ():
            if self.length + len(line) > keep or not line.endswith(b"\n"):
                break
            self.length += len(line)
            self._held += line if self._remote else b""
        if self._remote:
            self.sync()
        else:
            with open(self._path, "ab") as file:
                file.truncate(self.length)

    def add(self, data: bytes) -> None:
        """Appends to the file."""
        if self._remote:
            self._held += data
        else:
            with open(self._path, "ab") as file:
                file.write(data)
        self.length += len(data)

    def sync(self) -> None:
        """Returns once all that was added is durable."""
        if self._remote:
            self._folder.publish(self._name, bytes(self._held))
        elif os.path.exists(self._path):
            files.sync(self._path)

    def lines(self) -> Iterator[bytes]:
        """Iterates over the file's lines, from the first."""
        if self._remote:
            return iter(bytes(self._held).splitlines())
        return self._stored_lines() if os.path.exists(self._path) else iter(())

    def _stored_lines(self) -> Iterator[bytes]:
        with files.opened(self._path) as file:
            yield from file


def has_tensorboard() -> bool:
    """Whether TensorBoard is installed."""
    return importlib.util.find_spec("tensorboard") is not None


class TensorBoardWriter:
    """One event file. Its first events tell TensorBoard to forget the steps after `step`."""

    def __init__(self, folder: Folder, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        folder.make(_FOLDER)
        name = f"{_FOLDER}/events.out.tfevents.{time.time():.6f}.longtail"
        self._file = AppendOnlyFile(folder, name)
        self._write(file_version="brain.Event:2")
        self._write(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, line: dict[str, Any]) -> None:
        """Writes the scalars of a line of `metrics.jsonl` as one event."""
        values = [{"tag": tag, "simple_value": x} for tag, x in _scalars(line) if x is not None]
        self._write(step=line["step"], summary={"value": values})

    def sync(self) -> None:
        """Make the events so far durable."""
        self._file.sync()

    def _write(self, **fields: Any) -> None:
        # Late, since protobuf is slow to import. TensorBoard's own writer is far slower still.
        from tensorboard.compat.proto.event_pb2 import Event

        from longtail.data.formats.tfrecord import framed

        self._file.add(framed(Event(wall_time=time.time(), **fields).SerializeToString()))


def _scalars(line: dict[str, Any]) -> Iterator[tuple[str, float | None]]:
    for name in ("loss", "lr_factor", "samples_per_second"):
        yield f"train/{name}", line.get(name)
    for table, counts in line.get("tables", {}).items():
        yield f"rows/{table}", counts["rows"]
    for label, figures in line.get("metrics", {}).items():
        yield from ((f"{line['kind']}/{label}/{name}", x) for name, x in figures.items())


class NoMetricsLog:
    """A metrics log that writes nothing, for ranks other than the leader."""

    curves = None

    def add(self, kind: str, **facts: Any) -> None:
        pass

    def sync(self) -> None:
        pass


class MetricsLog:
    """Writes `metrics.jsonl`, and the same figures for TensorBoard.

    A checkpoint records the file's length. Resuming cuts it back to that, so no step is in twice.

    Attributes:
        curves: a selection of the lines, for the report.
    """

    def __init__(self, folder: RunFolder, state: TrainerState, *, tensorboard: bool) -> None:
        self._folder, self._state = folder, state
        with folder.writing():
            self._file = AppendOnlyFile(folder.files, _FILE, keep=state.history_bytes)
            wanted = tensorboard and has_tensorboard()
            self._board = TensorBoardWriter(folder.files, state.step) if wanted else None
            self.curves = Curves(self._lines())

    def add(self, kind: str, **facts: Any) -> None:
        """Logs a line about the present step."""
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
            self._file.add(json.dumps(line, allow_nan=False).encode() + b"\n")
            if self._board:
                self._board.add(line)

    def sync(self) -> None:
        """Make the lines so far durable, and note them in the state. Call it before a save."""
        with self._folder.writing():
            self._file.sync()
            if self._board:
                self._board.sync()
        self._state.history_bytes = self._file.length

    def _lines(self) -> Iterator[dict[str, Any]]:
        """Yields the log's lines as dicts, and skips any that an edit has spoiled."""
        for text in self._file.lines():
            with contextlib.suppress(ValueError):
                if isinstance(line := json.loads(text), dict) and {"kind", "step"} <= line.keys():
                    yield line
