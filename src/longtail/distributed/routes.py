"""The two ways that rows and sums go between ranks: through the hosts, or from GPU to GPU."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from longtail.distributed import wire
from longtail.distributed.link import Link
from longtail.distributed.wire import Parcel
from longtail.table.state import TableState

if TYPE_CHECKING:
    from longtail.device.link import DeviceLink


class HostRoute:
    """The route with floats in the hosts' messages. Calls take all the tables, by number."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._apart: Sequence[int] = ()

    def pull(self, shards: Sequence[TableState], sent: Parcel, received: Parcel) -> None:
        """Answers the questions that were received, and fills the copies that those sent name."""
        answers = wire.answer(shards, received.messages(), self._apart)
        sizes = [wire.answer_bytes(message, self._apart) for message in sent.messages()]
        answers = self._link.all_to_all(answers, sizes)
        wire.fill(copies_of(shards), sent.messages(), answers.messages(), self._apart)

    def take(self, copies: Mapping[int, TableState]) -> Parcel:
        """Turns these copies' gradients into messages. `give` must follow."""
        return wire.take(copies, self._link.size, self._apart)

    def give(
        self, shards: Sequence[TableState], sent: Parcel, received: Parcel, scale: float
    ) -> None:
        """Adds the gradients that were received to the shards' pending ones."""
        wire.give(shards, received.messages(), scale, self._apart)


class DeviceRoute(HostRoute):
    """The route from GPU to GPU, for some tables.

    Their messages have only keys and counts, and their floats follow in one all-to-all.

    Args:
        apart: For each table, its dim if it is one of them, or else 0.
    """

    def __init__(self, link: Link, apart: Sequence[int], device: "DeviceLink") -> None:
        from longtail.device import payload  # It loads Triton.

        super().__init__(link)
        self._apart, self._device, self._payload = apart, device, payload

    def pull(self, shards: Sequence[TableState], sent: Parcel, received: Parcel) -> None:
        coming, going = (wire.payload(one.messages(), self._apart) for one in (sent, received))
        rows = self._payload.rows_of(shards, going, self._device)
        with self._device.using():
            rows = self._link.all_to_all_floats(rows, going.sizes, coming.sizes)
        super().pull(shards, sent, received)
        self._payload.lend(copies_of(shards), coming, self._device, rows)

    def give(
        self, shards: Sequence[TableState], sent: Parcel, received: Parcel, scale: float
    ) -> None:
        going, coming = (wire.payload(one.messages(), self._apart) for one in (sent, received))
        sums = self._payload.take_sums(copies_of(shards), going, self._device)
        with self._device.using():
            sums = self._link.all_to_all_floats(sums, going.sizes, coming.sizes)
        super().give(shards, sent, received, scale)
        self._payload.give_sums(shards, coming, self._device, sums, scale)


def copies_of(shards: Iterable[TableState]) -> list[TableState]:
    return [shard.readable for shard in shards]
