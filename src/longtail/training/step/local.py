"""The backend that holds a model and its optimizers in this process."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

import longtail as lt
from longtail import checkpoint
from longtail.config.run import ResolvedConfig
from longtail.data.batch import Batch
from longtail.errors import InvalidValueError
from longtail.files import PathLike
from longtail.models.layers import NORM_MOMENTUM
from longtail.models.schema import Inputs
from longtail.optim.optimizer import step_all
from longtail.optim.rates import Rates
from longtail.run.storage import Storage
from longtail.table.info import Stats, totals
from longtail.table.ranks import ALONE, Ranks
from longtail.training.logs.stopwatch import Stopwatch
from longtail.training.step import device
from longtail.training.step.averaging import Average
from longtail.training.step.compiling import CompiledNetwork
from longtail.training.step.micro_batches import backward_in_parts
from longtail.training.step.optimizers import build_optimizers
from longtail.training.step.repeating import prepare_repeat

_FEWEST_ROWS_TO_NORMALISE = 64


class LocalBackend:
    """Holds a model in this process, and trains it. The last of its `optimizers` is the network's.

    Online, a batch may be short. Each of its rows then counts as much as one of a full batch, and
    if they are too few to tell their own statistics, batch norm uses the running ones.
    """

    ranks: Ranks = ALONE

    def __init__(self, config: ResolvedConfig, run: PathLike | None = None) -> None:
        """Builds the model. Only with a `run`'s folder do its tables go in the config's tiers."""
        self.model = config.build_model()
        storage = config.storage.beside(config.data.context)[0] if run else None
        self.storage = Storage(storage, self.model, run or ".")
        self.optimizers = build_optimizers(config, self.model)
        self.random, self.stopwatch = device.RandomState(), Stopwatch()
        self._config, self._number = config, 1
        self._norms = [m for m in self.model.modules() if isinstance(m, torch.nn.BatchNorm1d)]
        self._rates = Rates(self.optimizers)
        self._compiled = CompiledNetwork(self.model.net, config, self._own_rows())
        options = config.train
        self._may_fuse = not options.compile
        self._halved = options.precision == "bfloat16"
        self.average = Average(self.model.net, options.average and not config.is_online)
        learning = (part for name, part in self.model.lookups.items() if name != "statistics")
        self._clipped = torch.nn.ModuleList([*learning, self.model.net])

    def move_to_device(self) -> None:
        """Moves the model to the config's device, once any rows that it starts with are in."""
        options = self._config.train
        if self._halved and options.device == "cpu":
            device.warn_if_slow()
        self.random = device.RandomState(
            device.move(self.model, self.optimizers[-1], options.device)
        )

    def step(self, batch: Batch, *, number: int = 1, rate: float = 1, repeated: int = 0) -> float:
        """Takes one step, and returns the mean loss before it.

        Args:
            number: the step's, in the whole run.
            rate: a factor on all the learning rates.
            repeated: how many epochs have had these rows before. Only the first counts their ids.
        """
        self._number = number
        self._rates.scale(rate)
        share = self._prepare(len(batch))
        loss = self._gradients(batch, share).item()
        if not math.isfinite(loss):
            raise InvalidValueError(
                f"training diverged (the loss is {loss}); "
                "lower optimizer.dense.lr or optimizer.tables.lr"
            )
        if limit := self._config.optimizer.max_grad_norm:
            lt.clip_grad_norm_(self._clipped, limit)
        step_all(self.optimizers, repeated)
        self.average.add()
        self.storage.enforce_budget()
        self.stopwatch.lap("optimizers")
        return loss / share

    def settle(self) -> None:
        self.average.settle()

    def prepare_repeat(self, steps: int, rate: float) -> None:
        prepare_repeat(self._config, self.model, steps, rate)
        self.storage.enforce_budget()

    def save(self, path: str, others: Sequence[Any], extra: Any) -> int:
        stateful = [*self._stateful(), *others]
        return checkpoint.save(path, self.model, stateful, delta=True, extra=extra)

    def load(self, path: str, others: Sequence[Any], version: int | None) -> checkpoint.LoadReport:
        stateful = self.optimizers if version else [*self._stateful(), *others]
        report = checkpoint.load(path, self.model, stateful, version=version)
        self.storage.enforce_budget()
        return report

    def ready_to_score(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        return self.storage.within_budget(batches)

    def table_stats(self) -> dict[str, Stats]:
        return totals(
            {name: one.stats() for name, one in lt.tables(self.model).items()}, self.ranks
        )

    def announce_spilling(self) -> None:
        for notice in filter(None, self.ranks.gather(self.storage.spiller.notice)):
            self.storage.spiller.announce(notice)

    def _stateful(self) -> list[Any]:
        return [*self.optimizers, self.random, *[self.average] * self.average.is_on]

    def _own_rows(self) -> int:
        """How many rows of a full batch this process works on."""
        return self._config.train.batch_size

    def _gradients(self, batch: Batch, share: float) -> torch.Tensor:
        """Adds the gradients of the mean loss times `share`, and returns that product."""
        inputs = self.model.look_up(batch, fuse=self._may_fuse, count=self.ranks.size)
        self.stopwatch.lap("lookups")
        loss = self._backward(inputs, functools.partial(self._loss, batch, share))
        self.stopwatch.lap("backward")
        return loss

    def _backward(self, inputs: Inputs, loss_of: Any) -> torch.Tensor:
        if (parts := self._config.train.micro_batches) > 1:
            net = self.model.fused_net if self._may_fuse else self.model.net
            return backward_in_parts(
                net, self._network, inputs, loss_of, parts=parts, random=self.random
            )
        loss: torch.Tensor = loss_of(self._network(inputs))
        self.stopwatch.lap("forward")
        torch.autograd.backward(loss)
        return loss

    def _network(self, inputs: Inputs) -> Any:
        if self._may_fuse and self.model.fuses:
            return self.model.outputs(inputs, halved=self._halved)
        with torch.autocast(self.model.net._device.type, torch.bfloat16, enabled=self._halved):
            return self._compiled(inputs)

    def _loss(self, batch: Batch, share: float, outputs: Any) -> torch.Tensor:
        loss = self.model.loss(outputs, batch)
        return loss if share == 1 else loss * share

    def _prepare(self, rows: int) -> float:
        """Sets up the model and its batch norms for a step. Returns the rows' share of a step."""
        online, full = self._config.is_online, self._config.train.batch_size
        if rows < 2 and not online and not self._config.data.is_events:
            raise InvalidValueError("there is only one row to train on; a model needs more data")
        if not self.model.training:
            self.model.train()
        for norm in self._norms:
            if norm.num_batches_tracked is not None:
                norm.train(not online or rows >= min(full, _FEWEST_ROWS_TO_NORMALISE))
                # The running variance starts at 1, thousands of times that of fresh embeddings, and
                # would spoil the first 100 steps' validations. Start it as a plain average instead.
                norm.momentum = max(NORM_MOMENTUM, 1 / (int(norm.num_batches_tracked) + 1))
        return rows / full if online else 1.0
