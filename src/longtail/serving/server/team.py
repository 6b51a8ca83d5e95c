"""The processes of one server: how they start and end, and how they reach each other."""

import asyncio
import ctypes
import gc
import mmap
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess

from longtail import _core
from longtail.cpus import cores
from longtail.errors import InvalidValueError
from longtail.serving.refusals import log
from longtail.serving.stores.tiers import Storage
from longtail.table.spiller import limits

Handler = Callable[[socket.socket], None]

_BYTES_A_PROCESS = 1 << 30  # Twice its libraries, weights, item cache and requests' budget.
_SET_DEATH_SIGNAL = 1  # Of Linux's `prctl`.
_NO_SHARING = "processes share rows only on Linux, with no limit on their address space"


def default_processes(storage: Storage) -> int:
    """One for each core that there is memory for, if they can share the rows."""
    count = min([cores(), *(limit.total // _BYTES_A_PROCESS for limit in limits())])
    if storage is not None or count <= 1:
        return 1
    if not _core.serving.share_layers():
        log.warning("%s, so one process serves", _NO_SHARING)
        return 1
    return count


def shared_integers(count: int) -> "memoryview[int]":
    """Makes zeros that this process will share with those that it forks."""
    return memoryview(mmap.mmap(-1, 8 * count)).cast("q")


class Total:
    """A sum over the processes. In each, one thread may change its part."""

    def __init__(self, team: "Team") -> None:
        self._team, self.parts = team, shared_integers(team.size)

    def __int__(self) -> int:
        return sum(self.parts)

    def add(self, amount: int) -> None:
        self.parts[self._team.rank] += amount

    def set(self, part: int) -> int:
        """Sets this process's part, and returns the sum."""
        self.parts[self._team.rank] = part
        return sum(self.parts)

    def add_within(self, amount: int, limit: int) -> bool:
        """Adds, unless the sum would pass the limit. Of two that race, at least one sees both."""
        self.add(amount)
        if not (fits := sum(self.parts) <= limit):
            self.add(-amount)
        return fits


class Flag:
    """An integer that the leader sets and all read."""

    def __init__(self) -> None:
        self._word = shared_integers(1)

    def __int__(self) -> int:
        return self._word[0]

    def __bool__(self) -> bool:
        return self._word[0] != 0

    def set(self, value: int = 1) -> None:
        self._word[0] = value


class Team:
    """It is one process until `fork`. That one leads, with rank 0, and the others end with it.

    Attributes:
        bodies, parsing: The bytes that requests hold for each.
        queued: The requests that wait for a worker.
        closed: The HTTP connections that have ended.
        turns: For each model, how many versions it has had.
    """

    def __init__(self, size: int, models: int) -> None:
        self.size, self.rank = size, 0
        self.bodies, self.parsing, self.queued, self.closed = (Total(self) for _ in range(4))
        self.grpc_port, self.loaded, self.stopping = Flag(), Flag(), Flag()
        self.turns = [Flag() for _ in range(models)]
        self._inboxes: list[tuple[socket.socket, socket.socket]] = []
        self._watcher: threading.Thread | None = None

    @property
    def others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def fork(self, work: Callable[[], None]) -> None:
        """Starts the other processes, which do `work`. Call it before any thread is started."""
        if self.size == 1:
            return
        if not _core.serving.share_layers():
            raise InvalidValueError(f"{_NO_SHARING}; leave out --processes")
        self._inboxes = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(self.size)]
        gc.freeze()  # Or else a collection would copy every page that the libraries are on.
        make = multiprocessing.get_context("fork").Process
        processes = [
            make(target=self._join, args=(rank, os.getpid(), work)) for rank in self.others
        ]
        for process in processes:
            process.start()
        self._keep_own_inbox()
        self._watcher = threading.Thread(target=_watch, args=processes, daemon=True)
        self._watcher.start()

    def wait(self) -> None:
        """In the leader, waits until the others have ended."""
        if self._watcher:
            self._watcher.join()

    def send(self, rank: int, subject: str, peer: socket.socket) -> None:
        """Gives another process a socket, and closes it here. On an OSError it stays open."""
        socket.send_fds(self._inboxes[rank][1], [subject.encode()], [peer.fileno()])
        peer.close()

    def call(self, rank: int, subject: str) -> socket.socket:
        """Opens a connection to another process."""
        ours, theirs = socket.socketpair()
        with theirs:
            self.send(rank, subject, theirs)
        return ours

    def listen(self, handlers: Mapping[str, Handler]) -> None:
        """Has the running loop give each socket that is sent here to its subject's handler."""

        def receive(inbox: socket.socket) -> None:
            subject, descriptors, *_ = socket.recv_fds(inbox, 100, 1)
            for descriptor in descriptors:  # It is lost if this process may open no more.
                handlers[subject.decode()](socket.socket(fileno=descriptor))

        if self._inboxes:
            inbox = self._inboxes[self.rank][0]
            asyncio.get_running_loop().add_reader(inbox, receive, inbox)

    def _join(self, rank: int, leader: int, work: Callable[[], None]) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):  # The leader says when to stop.
            signal.signal(number, signal.SIG_IGN)
        ctypes.CDLL(None).prctl(_SET_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() == leader:
            self.rank = rank
            self._keep_own_inbox()
            work()

    def _keep_own_inbox(self) -> None:
        for rank in self.others:
            self._inboxes[rank][0].close()
            self._inboxes[rank][1].setblocking(False)


def _watch(*processes: BaseProcess) -> None:
    """Ends the server if a process fails, since that may have held a lock on the rows."""
    running = {process.sentinel: process for process in processes}
    while running:
        for sentinel in running.keys() & multiprocessing.connection.wait(running):
            (process := running.pop(sentinel)).join()
            if status := process.exitcode:
                how = f"signal {-status}" if status < 0 else f"status {status}"
                log.critical("process %d ended with %s, so the server ends", process.pid, how)
                os._exit(1)
