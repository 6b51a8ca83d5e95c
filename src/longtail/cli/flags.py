"""The flags that several commands share, and the model that `predict` or `evaluate` opens."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from longtail.errors import InvalidValueError

if TYPE_CHECKING:
    from longtail.evaluation.scorer import Scorer

Cpus = Annotated[str | None, Option(metavar="LIST", help="Run only on these CPUs, such as 0-3,8.")]
CacheWays = Annotated[
    int | None,
    Option(metavar="N", help="Reserve N ways of the last-level cache, through Linux resctrl."),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
SkipBadRows = Annotated[
    bool, Option("--skip-bad-rows", help="Count and leave out rows that cannot be read.")
]
MemorySize = Annotated[
    str | None,
    Option("--memory", metavar="SIZE", help="For the tables. The other rows go to --spill."),
]
SpillFolder = Annotated[
    str | None,
    Option("--spill", metavar="FOLDER", help="Keep rows in a scratch file here."),
]


def check_apart(out: str, data: Sequence[str]) -> None:
    """Raises unless `out` may be written, and is none of the data."""
    from longtail.data.formats.places import expand
    from longtail.outputs import check_output, same_file

    check_output(out)
    found = (place.path for given in data for place in expand(given))
    if any(same_file(out, path) for path in itertools.chain(data, found)):
        raise InvalidValueError(f"{out} is also an input; choose another --out")


def open_scorer(
    path: str, memory: str | None, spill: str | None, threads: int | None = None
) -> "Scorer":
    """Opens a run or a bundle for scoring. Only a run loads torch. `threads` is a bundle's."""
    from longtail.bundle.directory import is_bundle

    if not is_bundle(path):
        from longtail.evaluation.runs import TrainedRun

        return TrainedRun(path, memory, spill)
    from longtail.data.shuffle import cache_folder
    from longtail.evaluation.bundles import BundleScorer
    from longtail.serving.stores.tiers import storage_from_flags

    return BundleScorer(
        path, None, storage_from_flags(memory, spill or (memory and cache_folder())), threads
    )
