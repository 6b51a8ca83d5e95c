"""Keeps all of a server's processes at one version, on one copy of its rows.

Only the leader follows a bundle and holds its rows, in memory that the others can read. It offers
them each new version, and they load all of it but the rows. Once they have, it sets a flag, which
moves every process at the same instant. It keeps the old rows until all have let go of them.
"""

import json
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, cast

from longtail.bundle.rows import Layer, Rows, TableShape
from longtail.checkpoint.manifest import Stamp
from longtail.errors import StorageError
from longtail.serving.follower import Follower
from longtail.serving.server.team import Flag
from longtail.serving.stores.base import RowStore, View, Wanted
from longtail.serving.version import Version

_DRAIN_SECONDS = 0.002


class Line(Connection):
    """A connection between the leader and another process, about one model."""

    def __init__(self, peer: socket.socket) -> None:
        super().__init__(peer.detach())

    def tell(self, **message: Any) -> None:
        self.send_bytes(json.dumps(message).encode())

    def hear(self) -> Any:
        return json.loads(self.recv_bytes())


class _Offer(NamedTuple):
    turn: int
    version: Version


class _InStep(Follower):
    """An offered version is the current one from the moment that its turn is set."""

    _turn: Flag
    _offer: _Offer | None = None

    @property
    def current(self) -> Version:
        if (offer := self._offer) and int(self._turn) == offer.turn:
            return offer.version
        return super().current

    def _settle(self) -> None:
        """Keeps the offered version if its turn has come, and otherwise retires it."""
        if offer := self._offer:
            super().move_to(self.current)
            self.retire(offer.version)
            self._offer = None


class Leader(_InStep):
    def __init__(self, path: str, turn: Flag, lines: Sequence[Line], **options: Any) -> None:
        self._turn, self._lines = turn, lines
        self._lent: Sequence[Layer] = ()  # Kept, since the others may be reading them.
        self._depth = 0
        super().__init__(path, **options)
        self.move_to(self.current)

    def release_retired(self) -> bool:
        """Also tells the others of merged deltas, so that they stop looking through those."""
        released = super().release_retired()
        if not self.is_closed and len(layers := _layers_of(self.current)) < self._depth:
            self._depth = len(layers)
            for line in self._lines:
                line.tell(layers=[layer.address() for layer in layers])
        return released

    def move_to(self, version: Version) -> None:
        """Moves every process to the version, or none."""
        self._offer = offer = _Offer(int(self._turn) + 1, version)
        layers, stamp = _layers_of(version), version.manifest
        addresses = [layer.address() for layer in layers]
        problems = self._ask(layers=addresses, turn=offer.turn, number=stamp.version, id=stamp.id)
        if not problems:
            self._turn.set(offer.turn)
        self._settle()
        self._ask()
        if problems:
            raise StorageError(f"a process cannot load version {stamp.version}: {problems[0]}")
        self._lent, self._depth = layers, len(layers)

    def _ask(self, **message: Any) -> list[str]:
        for line in self._lines:
            line.tell(**message)
        return [problem for line in self._lines if (problem := line.hear().get("problem"))]


def _layers_of(version: Version) -> Sequence[Layer]:
    return version.view.layers(dict)


class _Borrowed(View, RowStore):
    """The leader's layers. As a store or a parent, it gives the view that is `offered`."""

    def __init__(self, offered: list[Layer]) -> None:
        self._offered, self.stack = offered, list(offered)

    def layers(self, wanted: Wanted) -> Sequence[Layer]:
        return self.stack

    def load(self, version: Stamp, shapes: Sequence[TableShape], rows: Iterable[Rows]) -> View:
        return _Borrowed(self._offered)

    def apply(self, version: Stamp, changes: Iterable[Rows]) -> View:
        return _Borrowed(self._offered)

    def release(self) -> None:
        self.stack = []


class Replica(_InStep):
    """Holds the versions that the leader names."""

    def __init__(self, path: str, turn: Flag, offered: list[Layer], number: int) -> None:
        self._turn = turn
        super().__init__(path, version=number, storage=_Borrowed(offered))

    def prepare(self, turn: int, number: int, id: str) -> None:
        """Loads a version, to be served if its turn comes."""
        self._offer = _Offer(turn, version := self.load(number))
        if version.manifest.id != id:
            raise StorageError("it was replaced while it was being read")

    def finish(self) -> None:
        """Keeps the offered version or the old one, and waits until nothing reads the other."""
        self._settle()
        while not self.release_retired():
            time.sleep(_DRAIN_SECONDS)

    def restack(self, layers: list[Layer]) -> None:
        cast(_Borrowed, self.current.view).stack = layers


def replicate(path: str, turn: Flag, line: Line, loaded: Callable[[Replica], None]) -> None:
    """Does as the leader says until it hangs up. `loaded` gets the replica at its first version."""
    replica: Replica | None = None
    offered: list[Layer] = []
    with line, suppress(EOFError, ConnectionError):
        while order := line.hear():
            offered[:] = map(Layer.at, order.pop("layers"))
            if replica and not order:
                replica.restack(list(offered))
                continue
            problem = None
            try:
                if replica is None:
                    loaded(replica := Replica(path, turn, offered, order["number"]))
                replica.prepare(**order)
            except Exception as error:
                problem = str(error) or repr(error)
            line.tell(problem=problem)
            line.hear()
            if replica:
                replica.finish()
            line.tell()
