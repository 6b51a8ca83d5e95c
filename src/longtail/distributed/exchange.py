"""The protocol between ranks that share tables.

Every call begins with a round in which each rank names its call and the size of its message to
each other. If any is a pull, all serve it, and those that wanted something else then say so again.
So ranks may make different lookups, and as many as they like, between their common calls.

The round also settles the route. Tables with a Device tier go from GPU to GPU if every rank can do
that just then, and through the hosts, as all others do, if not.
"""

import contextlib
import enum
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import distributed

from longtail.device import mirrors_in
from longtail.distributed import wire
from longtail.distributed.link import Link
from longtail.distributed.routes import DeviceRoute, HostRoute, copies_of
from longtail.distributed.wire import Parcel
from longtail.errors import NonFiniteGradientError, StateError
from longtail.optim import clip, stepping
from longtail.table.keys import KeyArray
from longtail.table.state import Exchange, TableState, discard_gradients, state_of
from longtail.table.table import Table


class _Call(enum.IntEnum):
    PULL = 0
    STEP = 1
    CLIP = 2
    ALL_TO_ALL = 3
    FLAGS = 4
    FORWARD = 5
    IDLE = 6


_DOING = {
    _Call.STEP: "in an optimizer's step()",
    _Call.CLIP: "in clip_grad_norm_",
    _Call.ALL_TO_ALL: "saving, loading or sharding",
    _Call.FLAGS: "at a barrier",
    _Call.FORWARD: "ending a forward pass",
    _Call.IDLE: "out of data",
}
_WITHOUT_THE_IDLE = (_Call.STEP, _Call.CLIP, _Call.FORWARD)


class _Vote(enum.IntEnum):
    """A rank's vote on whether to take the device route."""

    UNABLE = 0
    ABLE = 1
    WANTED = 2


class _Round(NamedTuple):
    """What each rank said in the round that begins a call."""

    calls: list[int]
    sizes: list[int]
    flags: list[int]
    votes: list[int]


class TorchExchange(Exchange):
    """The exchange over torch.distributed. One serves all the sharded tables of a process.

    Attributes:
        counts_the_idle: whether gradients are averaged over all ranks, or only those with data.
    """

    def __init__(self, timeout: float) -> None:
        self.link, self.counts_the_idle = Link(timeout), True
        self.rank, self.size = self.link.rank, self.link.size
        self._nothing = Parcel(np.empty(0, np.uint8), [0] * self.size)
        self._numbers: weakref.WeakKeyDictionary[TableState, int] = weakref.WeakKeyDictionary()
        self._stand_ins: list[TableState] = []  # For tables that are closed or collected.
        self._clipped: set[int] = set()  # Tables whose shards have a gradient, awaiting its step.
        self._apart: list[int] = []  # Each table's dim if it may take the device route, or else 0.

    def add(self, table: TableState, is_tiered: bool) -> None:
        """Takes on a table that holds this rank's shard. Ranks must add theirs in one order.

        Args:
            is_tiered: Whether it has a Device tier on every rank.
        """
        if is_tiered:
            self.link.connect_devices()
        self._apart.append(table.dim * is_tiered)
        self._numbers[table] = len(self._stand_ins)
        self._stand_ins.append(state_of(Table(1, seed=0)))
        table.exchange, table.copy = self, table.new_working_copy()

    def pull(self, wanted: Iterable[tuple[TableState, KeyArray]]) -> frozenset[TableState]:
        sharded = [(table, keys) for table, keys in wanted if table.exchange]
        asked = wire.ask(self._numbers, sharded, self.size)
        vote = self._vote(table for table, _ in sharded)
        self._serve(self._begin(_Call.PULL, asked.sizes, vote=vote), asked)
        return frozenset(table for table, _ in sharded)

    def before_step(self, groups: Sequence[tuple[Any, ...]]) -> None:
        numbered = [(self._numbered(tables), *settings) for tables, *settings in groups]
        numbers = [number for group in numbered for number in group[0]]
        self._push(_Call.STEP, numbers, numbered)
        self._clipped.difference_update(numbers)

    def clip(self, tables: Sequence[TableState], dense: float, limit: float) -> float:
        numbers = self._numbered(tables)
        self._push(_Call.CLIP, numbers, [dense, limit])
        self._clipped.update(numbers)
        return self._clip(tables, dense, limit)

    def discarded(self, tables: Iterable[TableState]) -> None:
        sharded = [table for table in tables if table.exchange]
        discard_gradients(copies_of(sharded))
        self._clipped.difference_update(self._numbered(sharded))

    def all_to_all(self, messages: Sequence[bytes]) -> list[bytes]:
        data = np.frombuffer(bytearray().join(messages), np.uint8)
        parcel = Parcel(data, list(map(len, messages)))
        received = self.link.all_to_all(parcel, self._begin(_Call.ALL_TO_ALL, parcel.sizes).sizes)
        return [message.tobytes() for message in received.messages()]

    def all_reduce_or(self, flags: int) -> int:
        return int(np.bitwise_or.reduce(self._begin(_Call.FLAGS, flags=flags).flags))

    def end_forward(self) -> None:
        """Serves lookups until all have ended theirs, since none can be served during backward."""
        self._begin(_Call.FORWARD)

    def idle(self) -> None:
        """Serves the other ranks and takes their steps, until all are idle."""
        self.leave_device()
        while (said := self._begin(_Call.IDLE)).calls != [_Call.IDLE] * self.size:
            if (call := min(said.calls)) != _Call.FORWARD:
                self._follow(call, said)
        self._drop_all_but([])

    def leave_device(self) -> None:
        """Brings all tables to the host, where they stay until this rank's next lookup."""
        for table in self._tables():
            for mirror in mirrors_in({table, table.readable}):
                mirror.release()

    def _device(self) -> Any:
        """The link to the device where this rank's lookups run, if any table has a tier."""
        mirrors = mirrors_in(copies_of(self._tables())) if any(self._apart) else []
        return mirrors[0].link if mirrors else None

    def _vote(self, tables: Iterable[TableState] = ()) -> _Vote:
        if self._device() is None:
            return _Vote.UNABLE
        return _Vote.WANTED if any(self._apart[n] for n in self._numbered(tables)) else _Vote.ABLE

    def _route(self, said: _Round) -> HostRoute:
        if _Vote.WANTED in said.votes and _Vote.UNABLE not in said.votes:
            return DeviceRoute(self.link, self._apart, self._device())
        return HostRoute(self.link)

    def _tables(self) -> list[TableState]:
        tables = list(self._stand_ins)
        for table, number in self._numbers.items():
            if table.exchange:
                tables[number] = table
        return tables

    def _numbered(self, tables: Iterable[TableState]) -> list[int]:
        return [self._numbers[table] for table in tables if table.exchange]

    def _begin(
        self, call: _Call, sizes: Sequence[int] | int = 0, flags: int = 0, vote: _Vote | None = None
    ) -> _Round:
        rows = np.empty((self.size, len(_Round._fields)), np.int64)
        rows[:, 0], rows[:, 1], rows[:, 2] = call, sizes, flags
        rows[:, 3] = self._vote() if vote is None else vote
        while _Call.PULL in (said := _Round(*self.link.swap(rows).T.tolist())).calls:
            if call == _Call.PULL:
                return said
            self._serve(said, self._nothing)
        active = set(said.calls) - {_Call.IDLE}
        if len(active) > 1 or (_Call.IDLE in said.calls and active.difference(_WITHOUT_THE_IDLE)):
            first = {each: said.calls.index(each) for each in said.calls}
            doing = [f"rank {rank} is {_DOING[_Call(each)]}" for each, rank in first.items()]
            raise StateError(
                f"the ranks are out of step: {', but '.join(doing)}. Every rank must step, clip, "
                "save and load together; if their data may end apart, train within model.join()"
            )
        return said

    def _serve(self, said: _Round, asked: Parcel) -> None:
        sizes = [n * (call == _Call.PULL) for call, n in zip(said.calls, said.sizes, strict=True)]
        tables, received = self._tables(), self.link.all_to_all(asked, sizes)
        self._route(said).pull(tables, asked, received)

    def _push(self, call: _Call, numbers: list[int], settings: Any) -> None:
        tables = self._tables()
        copies = {number: tables[number].readable for number in numbers}
        if any(self._apart):  # The messages' sizes depend on the route, so that is settled first.
            said = self._begin(call, vote=self._vote_on_sums([tables[n] for n in numbers]))
            taken = self._route(said).take(copies)
        else:
            taken = HostRoute(self.link).take(copies)
            said = self._begin(call, taken.sizes)
        received = self._send_gradients(taken, said)
        if _Call.IDLE in said.calls:
            self.gather([numbers, settings, sorted(self._clipped)])
        self._receive(taken, received, said, numbers)

    def _vote_on_sums(self, tables: list[TableState]) -> _Vote:
        from longtail.device import payload, step  # They load Triton.

        step.warn_of_unused_tiers(tables)
        tiered = [table.readable for table in tables if self._apart[self._numbers[table]]]
        return self._vote(tables) if payload.can_take_sums(tiered, self._device()) else _Vote.UNABLE

    def _send_gradients(self, taken: Parcel, said: _Round) -> Parcel:
        if not any(self._apart):
            return self.link.all_to_all(taken, said.sizes)
        sizes = self.link.swap(np.array(taken.sizes, np.int64)[:, None])
        return self.link.all_to_all(taken, sizes.ravel().tolist())

    def _receive(self, taken: Parcel, received: Parcel, said: _Round, numbers: list[int]) -> None:
        tables = self._tables()
        senders = self.size - (0 if self.counts_the_idle else said.calls.count(_Call.IDLE))
        self._route(said).give(tables, taken, received, 1 / senders)
        if texts := {n: tables[n].readable for n in numbers if tables[n].strings}:
            wire.give_texts(tables, self.all_to_all(wire.take_texts(texts, self.size)))

    def _clip(self, tables: Sequence[TableState], dense: float, limit: float) -> float:
        norm = clip.joint_norm([dense, *self.gather(clip.squared_norm(tables))])
        clip.scale(tables, clip.factor_for(norm, limit))
        return norm

    def _follow(self, call: int, said: _Round) -> None:
        """Joins a step or clipping as an idle rank, with the first active rank's settings."""
        received = self._send_gradients(self._nothing, said)
        orders: Any = self.gather(None)[said.calls.index(call)]
        numbers, settings, clipped = orders
        self._drop_all_but(clipped)
        self._receive(self._nothing, received, said, numbers)
        tables = self._tables()
        if call == _Call.CLIP:
            self._clipped.update(numbers)
            self._clip([tables[number] for number in numbers], *settings)
            return
        self._clipped.difference_update(numbers)
        groups = [([tables[number] for number in own], *rest) for own, *rest in settings]
        with contextlib.suppress(NonFiniteGradientError):  # The active ranks raise it.
            stepping.apply(groups, device_tiers=False)

    def _drop_all_but(self, numbers: Iterable[int]) -> None:
        tables = self._tables()
        discard_gradients([tables[number] for number in self._clipped.difference(numbers)])


_exchanges: weakref.WeakKeyDictionary[Any, TorchExchange] = weakref.WeakKeyDictionary()


def shared_exchange(timeout: float) -> TorchExchange:
    """Returns the default process group's exchange. The first call sets its timeout."""
    if (world := distributed.group.WORLD) not in _exchanges:
        _exchanges[world] = TorchExchange(timeout)
    return _exchanges[world]
