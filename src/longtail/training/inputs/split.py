"""Decide which rows a run trains on and validates on, so that its figures are honest."""

import math
import os
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from longtail.data import holdout
from longtail.data.census import Census, Hashes, row_hashes
from longtail.data.chunk import Chunk
from longtail.data.encoding import Tally, processed
from longtail.data.epochs import Epochs
from longtail.data.features import Checked, FeatureSpec, Targets, Timestamp
from longtail.data.holdout import Learned
from longtail.data.inference.fitting import usual_value
from longtail.data.inference.infer import Inference
from longtail.data.inference.sample import Sample, part_to_parse
from longtail.data.source import Source
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.run.start import Split
from longtail.training.inputs.lineage import sampled
from longtail.urls import redacted

# The shares of rows in common from which it is the same data. Without a time to tell them apart,
# logs that were each rid of duplicates share many rows that are different events.
_ANY, _MUCH, _NEARLY_ALL = 0.02, 0.3, 0.99
_FEWEST_NEW_ROWS, _ROWS_TO_LOOK_AT = 20, 10_000
_MOST_TWINS = 0.3
_FEW_TWINS, _FEWEST_KINDS = (0.1, 3), 500  # Of a row, on average; and different rows.

Say = Callable[[str], None]


def at_random(source: Source, share: float) -> Split:
    """Holds out this share of the rows, but not more than stay in memory."""
    rows = max(source.estimate_rows(), 1)
    share = min(share, holdout.MOST_ROWS / rows)
    return Split(share=share, rows=math.ceil(rows * (1 - share)))


def named_twice(source: Source, valid: Source | None, say: Say) -> list[int]:
    """Finds the numbers of the training files that are validation files too, or are named twice."""
    seen = dict.fromkeys(map(_identity, valid.files if valid else ()), "it is validation data")
    found, files = [], set(source.files)
    for number, name in enumerate(source.names):
        if name in files and (reason := seen.get(_identity(name))):
            say(f"Not training on {name}{'' if 'validation' in reason else ' again'}: {reason}")
            found.append(number)
        elif name in files:
            seen[_identity(name)] = "it is named twice"
    check_some_are_left(len(source.names) - len(found))
    return found


def check_some_are_left(count: int) -> None:
    if not count:
        raise InvalidValueError(
            "all the training data is validation data too, so there would be nothing to train on; "
            "give other rows to --valid, or leave it out to have some held out"
        )


def _identity(path: str) -> str:
    return path if "://" in path else os.path.realpath(path)


def held_out(found: Inference, learned: Learned | None) -> Split:
    """Chooses the rows to hold out: the latest if there is a time, and new to any warm start."""
    wanted, rows = at_random(found.source, found.options.holdout).share, found.sample
    share, since = holdout.choose(rows.times, every := np.ones(len(rows), np.bool_), wanted)
    if since is not None and wanted < _MUCH and _starts_late(found, since):
        share, since = holdout.choose(rows.times, every, 2 * wanted)
        share /= 2
    split = Split(share=share, since=since, by_features=since is None and _has_repeats(found))
    if learned is None:
        return split
    clock = Targets(time=found.options.targets.time, time_format=found.options.time_format)
    sample = Sample(found.source, [*learned.columns, *clock.columns], part_to_parse(found.source))
    hashes, times = np.concatenate([*map(learned.hashes, sample.chunks)]), sample.times(clock)
    if (
        learned.sketch.overlap(hashes if times is None or since is None else hashes[times >= since])
        < _ANY
    ):
        return split
    if (new := learned.sketch.lacks(hashes)).sum() < _FEWEST_NEW_ROWS:
        return split.model_copy(update={"all_old": True})
    if learned.sketch.chance > _MOST_TWINS:  # The rows with no twin would be the unlikely ones.
        return split
    share, since = holdout.choose(times, new, wanted)
    return Split(share=share, since=since, only_new=True)


def _starts_late(found: Inference, since: float) -> bool:
    """Whether a feature first varies in the latest rows, so that training needs some of them."""
    rows = found.sample[:: len(found.sample) // _ROWS_TO_LOOK_AT + 1]
    assert rows.times is not None
    late = rows.times >= since
    for name, feature in found.spec.features.items():
        hashes = found.spec.hashes_of(name, rows)
        usual = None if isinstance(feature, Timestamp) else usual_value(hashes[~late])
        if usual is not None and (hashes[late] != np.uint64(usual)).sum() > _MUCH * late.sum():
            return True
    return False


def _has_repeats(found: Inference) -> bool:
    """Whether rows often come twice or so, as when a log repeats itself, but not far more often."""
    counts = np.unique(holdout.feature_hashes(found.sample), return_counts=True)[1]
    twins = (counts * (counts - 1.0)).sum() / counts.sum()
    twins *= max(found.source.estimate_rows() / counts.sum(), 1)
    return bool(_FEW_TWINS[0] <= twins <= _FEW_TWINS[1] and len(counts) >= _FEWEST_KINDS)


def has_learned(learned: Learned, valid: Source) -> bool:
    """Whether the source of a warm start was trained on the validation data."""
    overlap = learned.sketch.overlap(sampled(learned, valid))
    return overlap >= (_ANY if learned.targets.time else _MUCH)


def repeats(train: Epochs, valid: Epochs | None, say: Say) -> tuple[list[str], list[str], bool]:
    """Finds, by their rows, the inputs that are copies, those that overlap, and if `valid` does."""
    census, names = train.survey().census, train.source.names
    copies = {n: names[first] for n, first in census.copies(census).items() if first != n}
    if valid:
        for number, first in census.copies(valid.survey().census).items():
            copies[number] = f"the validation data {valid.source.names[first]}"
    enough, overlapping = _ANY if train.targets.time else _MUCH, []
    others = [number for number in census.rows if number not in copies]
    for number, (share, owner, _) in census.repeated(others).items():
        if share >= _NEARLY_ALL:
            copies[number] = names[owner]
        elif train.targets.time:
            say(f"Reading once the {share:.0%} of {names[number]} that is in {names[owner]} too")
            overlapping.append(redacted(names[number]))
        elif share >= enough:
            _warn(f"{share:.0%} of the rows of {names[number]} are like rows of {names[owner]}")
    for number, other in copies.items():
        say(f"Not training on {names[number]}: its rows are in {other}")
    check_some_are_left(len(names) - len(copies))
    if copies or not valid:  # The census still has the copies' rows.
        return [names[number] for number in copies], overlapping, False
    share = census.sketch.overlap(valid.survey().census.sketch.hashes)
    if share >= enough:
        say(
            f"Not training on the {share:.0%} of the validation rows that the training data has too"
        )
    elif share >= 5 * _ANY:
        _warn(f"{share:.0%} of the validation rows are like training rows")
    return [], overlapping, share >= enough


def _warn(fact: str) -> None:
    message = (
        f"{fact}, far more than by chance. If they are the same events, the figures are too good; "
        "name the events' --time, and each is read once"
    )
    warnings.warn(message, LongtailWarning, stacklevel=2)


def rows_to_drop(
    split: Split, train: Source, valid: Source | None, spec: FeatureSpec, targets: Targets
) -> dict[str, Hashes]:
    """Returns a `Holdout`'s `repeats`: by input, the hashes of the rows to drop."""
    # Only data that does repeat itself needs all its hashes in memory.

    def whole(source: Source) -> Census:
        def hashed(chunk: Chunk) -> tuple[Checked, tuple[int, Hashes]]:
            checked = spec.encode_good(chunk, targets)
            return checked, (chunk.origin, row_hashes(checked.batch, spec, targets))

        census = Census(math.inf)
        for origin, hashes in processed(source, [*spec.columns, *targets.columns], hashed, Tally()):
            census.add(origin, hashes)
        return census

    def overlaps() -> Iterator[tuple[str, Hashes]]:
        census = whole(train)
        for number, (*_, hashes) in census.repeated(list(census.rows)).items():
            if redacted(train.names[number]) in split.overlapping:
                yield train.names[number], hashes

    dropped = dict(overlaps()) if split.overlapping else {}
    if not (valid and split.has_valid):
        return dropped
    theirs = whole(valid).sketch.hashes
    return {n: np.union1d(dropped[n], theirs) if n in dropped else theirs for n in train.names}
