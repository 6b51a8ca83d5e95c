"""A run's curves as TensorBoard events."""

import importlib.util
import io
import time
from collections.abc import Iterator
from typing import Any

from longtail.checkpoint.files import Folder
from longtail.training.journal import Journal

_FOLDER = "tensorboard"


def installed() -> bool:
    """Whether TensorBoard is."""
    return importlib.util.find_spec("tensorboard") is not None


def modules() -> tuple[Any, Any]:
    """TensorBoard's classes for an event and for writing one. The first call takes a while."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    return Event, RecordWriter


class Board:
    """One event file. Its first events tell TensorBoard to forget the steps after `step`."""

    def __init__(self, folder: Folder, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        folder.make(_FOLDER)
        name = f"{_FOLDER}/events.out.tfevents.{time.time():.6f}.longtail"
        self._journal = Journal(folder, name)
        self._write(file_version="brain.Event:2")
        self._write(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, line: dict[str, Any]) -> None:
        """The scalars of a line of `metrics.jsonl`."""
        values = [{"tag": tag, "simple_value": x} for tag, x in _scalars(line) if x is not None]
        self._write(step=line["step"], summary={"value": values})

    def sync(self) -> None:
        """Make the events so far durable."""
        self._journal.sync()

    def _write(self, **fields: Any) -> None:
        (event, writer), record = modules(), io.BytesIO()
        writer(record).write(event(wall_time=time.time(), **fields).SerializeToString())
        self._journal.add(record.getvalue())


def _scalars(line: dict[str, Any]) -> Iterator[tuple[str, float | None]]:
    for name in ("loss", "lr_factor", "samples_per_second"):
        yield f"train/{name}", line.get(name)
    for table, counts in line.get("tables", {}).items():
        yield f"rows/{table}", counts["rows"]
    for label, figures in line.get("metrics", {}).items():
        yield from ((f"{line['kind']}/{label}/{name}", x) for name, x in figures.items())
