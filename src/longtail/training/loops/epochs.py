"""The loop over epochs, in one process or on ranks. It is the same for every model."""

import contextlib
import itertools
from collections.abc import Generator, Iterator

from longtail.data.batch import Batch
from longtail.run.folder import RunResult
from longtail.run.state import Best, Position
from longtail.training.inputs.dataset import Dataset
from longtail.training.loops.base import TrainingJob
from longtail.training.loops.validating import ValidatingLoop, gate_for
from longtail.training.publishing.schedule import PublishSchedule
from longtail.training.step.local import LocalBackend


class EpochLoop(ValidatingLoop[Dataset, LocalBackend]):
    """The loop over epochs. It takes the steps itself, in an order that the seed decides."""

    data_type = Dataset
    _batches: Iterator[tuple[int, Batch]]

    @classmethod
    def train(cls, job: TrainingJob[Dataset]) -> RunResult:
        config, gate = job.data.config, gate_for(job)
        with (
            PublishSchedule(config, job.backend.model, gate, job.data.store) as publishing,
            job.claimed(),
        ):
            loop = cls(job, job.backend, publishing, gate)
            if job.first and config.warm_start:
                loop.save()  # From here on, the source may go.
            return loop.run()

    def run(self) -> RunResult:
        if not self.state.final:
            with contextlib.closing(self._remaining_batches()) as rest:
                # Reading up to the position may take long, and a signal then has nothing to save.
                self._batches = itertools.chain(list(itertools.islice(rest, 1)), rest)
                self._train_and_validate()
        return self._finish()

    def _train_until(self, step: int) -> None:
        while self.state.step < step:
            self.run_due_hooks()
            if (drawn := next(self._batches, None)) is None:
                return
            if self._relearns and drawn[0] > self.state.position.epoch and not self._begin_epoch():
                self._batches = itertools.chain([drawn], self._batches)
                return
            self._step(self.backend, *drawn)
            if self.state.step % self._steps_per_line == 0:
                self.log_training()

    def _remaining_batches(self) -> Generator[tuple[int, Batch], None, None]:
        """Yields each batch still to train on, with its epoch."""
        # Only a step moves the position, so this may read ahead.
        start, rows = self.state.position.model_copy(), self.data.split.rows
        for epoch in range(start.epoch, self.config.train.epochs + 1):
            done = start if epoch == start.epoch else Position(epoch=epoch)
            self.progress.epoch(epoch, rows, done.rows)
            with contextlib.closing(self.data.epoch(epoch, skip=done.batches)) as batches:
                yield from ((epoch, batch) for batch in self.backend.storage.prefetching(batches))
            rows = self.state.position.rows

    def _make_final_model(self, best: Best) -> None:
        if best.step != self.state.step:
            self._go_back(best)
        self._complete(best, self.backend, self.checkpoints)
