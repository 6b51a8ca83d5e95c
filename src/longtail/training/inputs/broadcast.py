"""Online training on several ranks: the leader reads the source, and passes each batch on."""

import dataclasses

from longtail.data.batch import Batch
from longtail.data.sharing import decode, encode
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
    own = None if batch is None else dataclasses.replace(batch, distinct=None)
    heard: Batch | None = decode(ranks.all_to_all([encode(own)] * ranks.size)[0])
    return heard
