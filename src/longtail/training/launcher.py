"""Sets up the process for a run: its ranks, its folder, its progress lines and its seeds."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from longtail.config.resume import differences
from longtail.config.run import RunConfig
from longtail.distributed import link
from longtail.distributed.exchange import shared_exchange
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.files import PathLike
from longtail.outputs import is_kept_name
from longtail.run.fingerprints import Fingerprint, Frames
from longtail.run.folder import FollowerFolder, RunFolder
from longtail.run.start import RunStart
from longtail.settings import absolute
from longtail.table.ranks import ALONE, Ranks
from longtail.training.logs.progress import Progress
from longtail.training.step import device


@dataclass(frozen=True)
class Launch:
    """One process's part of a `train` command.

    Attributes:
        frames: data in memory, in place of the config's files.
        earlier: how the run in the folder started, if there is one to resume.
        cleanup: closes what is put on it when the command ends.
    """

    folder: RunFolder
    ranks: Ranks
    progress: Progress
    frames: Frames
    earlier: RunStart | None
    cleanup: ExitStack


@contextmanager
def launched(config: RunConfig, out: PathLike, frames: Frames) -> Iterator[Launch]:
    """Joins any other ranks, and checks that the run may go in `out`. Nothing is written."""
    with ExitStack() as stack:
        ranks = stack.enter_context(_joined(config))
        folder = RunFolder(out) if ranks.leads else FollowerFolder(out)
        earlier = ranks.run_on_all(lambda: _earlier_start(config, folder))
        if len(set(ranks.gather(earlier is not None))) > 1:
            raise InvalidValueError(
                f"{folder.path} holds a run for some ranks but not for others; put --out on a "
                "shared file system, or at a URL"
            )
        progress = stack.enter_context(Progress(quiet=not ranks.leads))
        stack.enter_context(device.prepared(config))
        stack.enter_context(torch.enable_grad())
        yield Launch(folder, ranks, progress, frames, earlier, stack)


@contextmanager
def _joined(config: RunConfig) -> Iterator[Ranks]:
    """Joins the ranks that were launched with this process. Only the leader shows warnings."""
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


def _earlier_start(config: RunConfig, folder: RunFolder) -> RunStart | None:
    folder.check_usable()
    _check_apart(config, absolute(folder.path).rstrip("/"))
    if earlier := folder.read_start():
        folder.refuse_changes("other settings", differences(earlier.config, config))
    return earlier


def _check_apart(config: RunConfig, out: str) -> None:
    if (bundle := config.publish.bundle) and _is_within(out, bundle):
        raise InvalidValueError(
            f"--publish {bundle} would hold the run too, and a bundle needs a folder of its own; "
            "choose another --publish"
        )
    if bundle and is_kept_name("run", bundle.removeprefix(f"{out}/").partition("/")[0]):
        raise InvalidValueError(f"{bundle} belongs to the run; choose another --publish")
    for flag, place in {"--out": out, "--publish": bundle}.items():
        for data in (*config.data.train, *config.data.valid):
            if place and _is_within(place, absolute(data)):
                raise InvalidValueError(
                    f"{place} is inside {data}, so its files would be read as data; "
                    f"choose another {flag}"
                )


def _is_within(place: str, folder: str) -> bool:
    return f"{place}/".startswith(f"{folder.rstrip('/')}/")


def check_same(ranks: Ranks, config: RunConfig, files: Mapping[str, Fingerprint]) -> None:
    """Raises unless all ranks have the same settings and data, since they divide the work."""
    if ranks.size == 1:
        return
    first = type(config).model_validate_json(ranks.run_on_leader(config.model_dump_json))
    contents = {path: one.sha256 for path, one in files.items()}
    theirs = ranks.run_on_leader(lambda: contents)
    others = (path for path in theirs | contents if contents.get(path) != theirs.get(path))
    own = differences(first, config) or [f"{path}: other contents" for path in others]
    for rank, changes in enumerate(ranks.gather(own)):
        if changes:
            raise InvalidValueError(
                f"rank {rank} differs from rank 0 in {changes[0]}; give every rank the same "
                "command, and the same files at the same paths"
            )
