"""A run under torchrun: joining the other ranks, and making sure that all mean the same run."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from longtail.config.resume import differences
from longtail.config.run import RunConfig
from longtail.distributed import link
from longtail.distributed.exchange import shared_exchange
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.run.start import RunStart
from longtail.table.ranks import ALONE, Ranks
from longtail.training.step import device


@contextmanager
def joined(config: RunConfig) -> Iterator[Ranks]:
    """The ranks that were launched with this process. Only the leader warns."""
    if link.launched_ranks() == 1:
        yield ALONE
        return
    options = config.train
    if options.device.startswith("cuda:"):
        raise InvalidValueError("each rank takes a GPU of its own; say --device cuda, unnumbered")
    if options.device == "cuda":
        device.name(own := f"cuda:{os.environ.get('LOCAL_RANK', 0)}")  # Raises if there is none.
        torch.cuda.set_device(own)
    link.start(options.timeout, cuda=options.device == "cuda")
    ranks = shared_exchange(options.timeout)
    with warnings.catch_warnings():
        if not ranks.leads:
            warnings.simplefilter("ignore", LongtailWarning)
        yield ranks
    ranks.all_reduce_or(0)  # The run's files are whole before any rank returns.


def check_same_folder(ranks: Ranks, folder: str, has_run: bool) -> None:
    if len(set(ranks.gather(has_run))) > 1:
        raise InvalidValueError(
            f"{folder} holds a run for some ranks but not for others; put --out on a shared file "
            "system, or at a URL"
        )


def check_same_run(ranks: Ranks, start: RunStart) -> None:
    """Every rank reads all the data, and takes its slice of each batch."""
    if ranks.size == 1:
        return
    first = RunStart.model_validate_json(ranks.run_on_leader(start.model_dump_json))
    other_files = [
        f"{path}: other contents"
        for path in start.files
        if start.files[path] != first.files.get(path)
    ]
    own = differences(first.config, start.config) or other_files
    for rank, changes in enumerate(ranks.gather(own)):
        if changes:
            raise InvalidValueError(
                f"rank {rank} differs from rank 0 in {changes[0]}; give every rank the same "
                "command, and the same files at the same paths"
            )
