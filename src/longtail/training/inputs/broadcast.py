"""Online training on several ranks: the leader reads the source, and passes each batch on."""

import numpy as np
import pyarrow as pa
import safetensors.numpy

from longtail.data.batch import Batch
from longtail.data.streams.stream import Stream
from longtail.table.ranks import Ranks


class BroadcastStream:
    """A stream as all ranks see it. Only the leader has the stream itself."""

    def __init__(self, stream: Stream | None, ranks: Ranks) -> None:
        self._stream, self._ranks = stream, ranks

    @property
    def skipped(self) -> int:
        return self._stream.skipped if self._stream else 0

    def next_batch(self) -> Batch | None:
        batch = self._ranks.run_on_all(lambda: self._stream.next_batch() if self._stream else None)
        return broadcast(self._ranks, batch)

    def idle_for(self, seconds: float) -> bool:
        return bool(
            self._ranks.all_reduce_or(bool(self._stream and self._stream.idle_for(seconds)))
        )

    def saved(self) -> None:
        if self._stream:
            self._stream.saved()


def broadcast(ranks: Ranks, batch: Batch | None) -> Batch | None:
    """Sends the leader's batch to every rank."""
    if ranks.size == 1:
        return batch
    data = ranks.all_to_all([b"" if batch is None else _encode(batch)] * ranks.size)[0]
    return _decode(data) if data else None


def _encode(batch: Batch) -> bytes:
    arrays = {name: a for name, a in vars(batch).items() if isinstance(a, np.ndarray)}
    if batch.texts is not None:
        cells = pa.record_batch([batch.texts.cast(pa.large_binary())], ["texts"])
        arrays["texts"] = np.frombuffer(cells.serialize(), np.uint8)
    return safetensors.numpy.save({name: np.ascontiguousarray(a) for name, a in arrays.items()})


def _decode(data: bytes) -> Batch:
    fields = safetensors.numpy.load(data)
    if "texts" in fields:
        schema = pa.schema({"texts": pa.large_binary()})
        fields["texts"] = pa.ipc.read_record_batch(pa.py_buffer(fields["texts"]), schema)[0]
    return Batch(**fields)
