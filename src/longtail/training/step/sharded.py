"""The backend of one of several ranks, which each hold a shard of every table."""

import numpy as np
import torch
from torch import Tensor

import longtail as lt
from longtail.config.run import ResolvedConfig
from longtail.data.batch import Batch
from longtail.distributed.exchange import TorchExchange
from longtail.distributed.sharding import spread
from longtail.files import PathLike
from longtail.table.remote import fetched
from longtail.training.step.local import LocalBackend

_FEWEST_ROWS_WITH_NORMS = 16


class ShardedBackend(LocalBackend):
    """A backend that is given the whole batch, and works on this rank's slice of it.

    Rows meet only within their slice: in batch norm, and as in-batch negatives. A batch too short
    to give each rank enough for batch norm goes to fewer ranks.

    The dense gradients are summed by hand, in one call with the loss and the running statistics.
    DDP's hooks would fire in every pass of a micro-batch, and cannot leave a rank out.
    """

    ranks: TorchExchange

    def __init__(self, config: ResolvedConfig, run: PathLike, ranks: TorchExchange) -> None:
        self.ranks = ranks
        super().__init__(config, run)
        spread(self.model, ranks)
        for tensor in self.model.net.state_dict().values():  # CPUs may round initial values apart.
            if torch.is_tensor(tensor):
                ranks.link.broadcast(tensor)
        self._trained = [one for one in self.model.parameters() if one.requires_grad]
        self._flat: Tensor | None = None

    def _own_rows(self) -> int:
        own = self._slice(self._config.train.batch_size)
        return int(own.stop - own.start)

    def _gradients(self, batch: Batch, share: float) -> Tensor:
        part, size = batch[self._slice(len(batch))], self.ranks.size
        weight = len(part) / len(batch)
        self._reseed()
        if len(part):
            loss = super()._gradients(part, share * weight * size).detach()
        else:
            loss = self._sit_out()
        total = self._sum(loss, weight)
        self.stopwatch.lap("exchange")
        return total

    def _slice(self, rows: int) -> slice:
        fewest = _FEWEST_ROWS_WITH_NORMS if self._norms else 1
        busy = min(max(rows // fewest, 1), self.ranks.size)
        first, end = (rows * min(self.ranks.rank + n, busy) // busy for n in (0, 1))
        return slice(first, end)

    def _reseed(self) -> None:
        """Seeds dropout by rank and step, so that a checkpoint needs no generator's state."""
        entropy = [self._config.seed, self.ranks.rank, self._number]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.model.net._device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _sit_out(self) -> Tensor:
        with fetched(list(lt.tables(self.model).values()), list):
            pass
        for norm in self._norms:
            if norm.training and norm.num_batches_tracked is not None:
                norm.num_batches_tracked += 1
        return torch.zeros((), device=self.model.net._device)

    @torch.no_grad()
    def _sum(self, loss: Tensor, weight: float) -> Tensor:
        """Averages the gradients and the loss, and the running statistics by their rows."""
        running = [
            statistic
            for norm in self._norms
            if norm.training and norm.running_mean is not None and norm.running_var is not None
            for statistic in (norm.running_mean, norm.running_var)
        ]
        grads = [torch.zeros_like(one) if one.grad is None else one.grad for one in self._trained]
        reached = loss.new_tensor([one.grad is not None for one in self._trained])
        pieces = [loss, reached, *(one * (weight * self.ranks.size) for one in running), *grads]
        sizes = [piece.numel() for piece in pieces]
        if self._flat is None or len(self._flat) != sum(sizes):
            self._flat = loss.new_empty(sum(sizes))
        torch.cat([piece.reshape(-1) for piece in pieces], out=self._flat)
        self.ranks.link.average(self._flat)
        loss, reached, *rest = self._flat.split_with_sizes(sizes)
        for statistic, mean in zip(running, rest, strict=False):
            statistic.copy_(mean)
        for one, grad, used in zip(
            self._trained, rest[len(running) :], reached.tolist(), strict=True
        ):
            one.grad = grad.view_as(one).to(one.dtype) if used else None
        return loss[0].clone()
