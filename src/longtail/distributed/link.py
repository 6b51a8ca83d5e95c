"""All-to-all messages over a torch.distributed group of their own."""

import atexit
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from longtail import cpus
from longtail.distributed.wire import Parcel
from longtail.errors import InvalidValueError, StateError
from longtail.table.shard import BUCKETS


def launched_ranks() -> int:
    """How many ranks there are, or will be once `start` is called."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if _is_launched() else 1


def _is_launched() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def start(timeout: float, *, cuda: bool) -> None:
    """Makes the default process group, unless there is one, as torchrun's variables describe it."""
    if distributed.is_initialized():
        return
    wait = timedelta(seconds=timeout)
    rank, size = 0, 1
    with contact(timeout):
        store: Any = distributed.HashStore()  # type: ignore[attr-defined]
        if _is_launched():
            store, rank, size = next(distributed.rendezvous("env://", timeout=wait))  # type: ignore[attr-defined]
            prefix = _fresh_prefix(store, rank, size, timeout)
            store = distributed.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        backend = "cpu:gloo,cuda:nccl" if cuda and distributed.is_nccl_available() else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=wait
        )
    atexit.register(_stop)


def _fresh_prefix(store: Any, rank: int, size: int, timeout: float) -> str:
    """Agrees on a name for this start of the job. Rank 0 makes it up, and tells each greeter.

    torchrun keeps its store over a restart, with the dead ranks' addresses and greetings in it, and
    its count of restarts differs from machine to machine.
    """
    token = f"longtail/{uuid.uuid4().hex}"
    if rank:
        store.set(f"longtail/greeting/{rank}", token)
        prefix: str = store.get(token).decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return prefix
    waiting, deadline = set(range(1, size)), time.monotonic() + timeout
    while waiting := {other for other in waiting if not store.check([f"{token}/heard/{other}"])}:
        if time.monotonic() > deadline:
            raise RuntimeError(f"timed out waiting for the ranks {sorted(waiting)}")
        for greeting in (f"longtail/greeting/{other}" for other in waiting):
            if store.check([greeting]):
                store.set(store.get(greeting).decode(), token)
        time.sleep(0.01)
    return token


def _stop() -> None:
    """Destroys the process group, which may abort the process if left to the interpreter's end."""
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def contact(timeout: float) -> Iterator[None]:
    """Words a failure of the collectives in the block."""
    try:
        yield
    except RuntimeError as error:
        if re.search("timed? ?out", str(error), re.IGNORECASE):
            cause = f"has not answered for {timeout:g} s: it is stuck or cut off, or it is slow"
            way_out = "Raise the timeout if it is only slow; or else start"
        else:
            cause, way_out = "has gone, and its own log says why", "Start"
        raise StateError(
            f"another rank {cause}. {way_out} the job again from its last checkpoint, as "
            "`torchrun --max-restarts` does by itself"
        ) from error


class Link:
    """Carries messages between ranks, always by gloo, since the hosts hold the keys.

    Attributes:
        sent: the bytes that have left for other ranks.
    """

    def __init__(self, timeout: float) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        if self.size > BUCKETS:
            raise InvalidValueError(
                f"a table has {BUCKETS:,} hash buckets, too few for {self.size:,} ranks; start "
                "fewer ranks, with more threads each"
            )
        self.sent, self.timeout = 0, timeout
        self._group = self._new_group("gloo")
        self._device_group: Any = None
        # gloo's socket thread spins on a lock that the sender holds. On busy cores it would wake,
        # take the sender's core, and spin there until its time slice ran out.
        cpus.stop_preempting("gloo_tcp_loop")

    def connect_devices(self) -> None:
        """Readies `all_to_all_floats`, on the default group's backend: NCCL, for GPUs."""
        self._device_group = self._device_group or self._new_group(None)

    def _new_group(self, backend: str | None) -> Any:
        with contact(self.timeout):
            return distributed.new_group(backend=backend, timeout=timedelta(seconds=self.timeout))

    def swap(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Sends row i to rank i, and returns the row from each."""
        sizes = [rows[0].nbytes] * self.size
        received = self.all_to_all(Parcel(rows.view(np.uint8).ravel(), sizes), sizes)
        return received.data.view(np.int64).reshape(rows.shape)

    def average(self, tensor: Tensor) -> None:
        """Averages a tensor over the ranks, in place. All get the same bits."""
        with contact(self.timeout):
            distributed.all_reduce(tensor, group=self._group if tensor.is_cpu else None)
        tensor.div_(self.size)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites a tensor with rank 0's."""
        with contact(self.timeout):
            distributed.broadcast(tensor, 0, group=self._group)

    def all_to_all(self, parcel: Parcel, sizes: list[int]) -> Parcel:
        """Sends a message to each rank, and returns one from each, of the given `sizes`."""
        received = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        data = torch.from_numpy(parcel.data)
        with contact(self.timeout):
            distributed.all_to_all_single(received, data, sizes, parcel.sizes, group=self._group)
        self.sent += sum(parcel.sizes) - parcel.sizes[self.rank]
        return Parcel(received.numpy(), sizes)

    def all_to_all_floats(self, floats: Tensor, going: list[int], coming: list[int]) -> Tensor:
        """Exchanges floats between devices, given how many go to each rank and come from it."""
        received = floats.new_empty(sum(coming))
        with contact(self.timeout):
            distributed.all_to_all_single(received, floats, coming, going, group=self._device_group)
        self.sent += floats.itemsize * (sum(going) - going[self.rank])
        return received
