"""Spreads a model's tables over the ranks, and wraps the rest in DistributedDataParallel."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from threading import Thread
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from longtail.device import limit_of, mirrors_in
from longtail.distributed import link
from longtail.distributed.exchange import TorchExchange, shared_exchange
from longtail.errors import InvalidValueError
from longtail.table import checks, snapshot
from longtail.table.discovery import Wrapper, enlist, ranks_for, table_states, tables
from longtail.table.info import stats_of
from longtail.table.shard import Shard
from longtail.table.state import TableState
from longtail.torch_internals import never_compiled


class Sharded(DistributedDataParallel, Wrapper):
    """DistributedDataParallel for a model with sharded tables.

    Within `join()`, a rank that is out of data goes on serving and updating its shards.
    """

    def __init__(self, module: nn.Module, exchange: TorchExchange | None, **options: Any) -> None:
        super().__init__(module, **options)
        self._exchange = exchange

    def forward(self, *inputs: Any, **options: Any) -> Any:
        outputs = super().forward(*inputs, **options)  # type: ignore[no-untyped-call]
        if self._exchange and self.training and torch.is_grad_enabled():
            _end_forward(self._exchange)
        return outputs

    def join_hook(self, **options: Any) -> JoinHook:
        dense: JoinHook = super().join_hook(**options)  # type: ignore[no-untyped-call]
        if self._exchange is None:
            return dense
        self._exchange.counts_the_idle = options.get("divide_by_initial_world_size", True)
        return _Idling(dense, self._exchange)


class TablesOnly(nn.Module, Wrapper):
    """Stands in for `Sharded` where nothing dense is trained, since torch refuses such a model."""

    def __init__(self, module: nn.Module, exchange: TorchExchange | None) -> None:
        super().__init__()
        self.module, self._exchange = module, exchange

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.module(*inputs, **options)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def join(self, divide_by_initial_world_size: bool = True) -> Iterator[None]:
        if self._exchange:
            self._exchange.counts_the_idle = divide_by_initial_world_size
        yield
        if self._exchange:
            self._exchange.idle()


@never_compiled
def _end_forward(exchange: TorchExchange) -> None:
    exchange.end_forward()


class _Idling(JoinHook):
    """A join hook that serves the tables on a thread, as the main one shadows dense collectives."""

    def __init__(self, dense: JoinHook, exchange: TorchExchange) -> None:
        self._dense, self._exchange = dense, exchange
        self._idling: Future[None] | None = None

    def main_hook(self) -> None:
        if self._idling is None:
            self._exchange.leave_device()  # Its stream is about to wait for the dense collectives.
            self._idling = Future()
            Thread(target=self._idle, args=[self._idling], daemon=True).start()
        if self._idling.done():
            self._idling.result()
        self._dense.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._idling.result() if self._idling else self._exchange.idle()
        self._dense.post_hook(is_last_joiner)

    def _idle(self, outcome: Future[None]) -> None:
        try:
            self._exchange.idle()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)


def shard(model: nn.Module, *, timeout: float = 600, **options: Any) -> Any:
    """Spreads each table's keys over the ranks, and wraps the model in DistributedDataParallel.

    Every rank calls it, with the same model. Tables take rank 0's seeds, and keep those of their
    rows that are this rank's. A table marked `local` is left alone. Gradients are averaged over the
    ranks, as dense ones are. If there is no process group, it starts one from torchrun's variables.

    Args:
        timeout: The most seconds that a rank waits for another, before it raises.
        options: For DistributedDataParallel, such as `find_unused_parameters=True`.
    """
    tables(model)  # Refuses what is no model.
    if isinstance(model, Wrapper | nn.parallel.DistributedDataParallel):
        raise InvalidValueError("this model is wrapped already; pass the plain one, once")
    if "process_group" in options or "device_mesh" in options:
        raise InvalidValueError("tables are sharded over all ranks; leave the process group out")
    timeout = checks.number("timeout", timeout, above=0)
    link.start(timeout, cuda=any(parameter.is_cuda for parameter in model.parameters()))
    exchange = shared_exchange(timeout) if link.launched_ranks() > 1 else None
    if exchange:
        spread(model, exchange)
    if any(parameter.requires_grad for parameter in model.parameters()):
        return Sharded(model, exchange, **options)
    return TablesOnly(model, exchange)


def barrier(model: nn.Module) -> None:
    """Waits for all ranks, and meanwhile serves their lookups in this rank's shards."""
    ranks_for(model).all_reduce_or(0)


def spread(model: nn.Module, exchange: TorchExchange) -> None:
    """Shards the tables that are neither sharded already nor local."""
    whole = {n: one for n, one in table_states(model).items() if not (one.exchange or one.local)}
    described = exchange.gather_results(
        lambda: {name: _facts(table) for name, table in whole.items()}
    )
    for rank, theirs in enumerate(described):
        _check_alike(described[0], theirs, rank)
    own = Shard(exchange.rank, exchange.size)
    for name, facts in described[0].items():
        for mirror in mirrors_in([whole[name]]):  # Most of its rows are about to go.
            mirror.release()
        snapshot.narrow(whole[name], own, facts["seed"])
        exchange.add(whole[name], all(theirs[name]["tiered"] for theirs in described))
    enlist(model, exchange)


def _facts(table: TableState) -> dict[str, Any]:
    settings = {name: repr(value) for name, value in vars(table.options).items()}
    del settings["storage"]
    stats = stats_of(table)
    contents = {"rows": stats.rows, "clock": stats.clock, "layout": repr(table.layout)}
    own = {"seed": table.seed, "tiered": limit_of(table) > 0}  # These may differ between ranks.
    return settings | contents | own | {"trainable": bool(table.trainable)}


def _check_alike(first: dict[str, Any], other: dict[str, Any], rank: int) -> None:
    way_out = "build, fill and load the model alike on every rank"
    if first.keys() != other.keys():
        raise InvalidValueError(
            f"rank 0 has the tables {list(first)}, but rank {rank} has {list(other)}; {way_out}"
        )
    for name, facts in first.items():
        for fact in facts.keys() - {"seed", "tiered"}:
            if facts[fact] != other[name][fact]:
                raise InvalidValueError(
                    f"table {name!r} has {fact}={facts[fact]} on rank 0, but "
                    f"{fact}={other[name][fact]} on rank {rank}; {way_out}"
                )
