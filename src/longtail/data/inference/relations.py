"""What the columns of a sample say about each other: codes, spellings, weights and histories."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from longtail.data.batch import Batch, Doubles, Ints
from longtail.data.cells import is_text, plain
from longtail.data.features import FeatureSpec, Id, IdList, Number
from longtail.data.inference.evidence import has_trend, values_differ
from longtail.data.inference.guess import Guess
from longtail.data.inference.profile import words_of
from longtail.data.inference.sample import Sample

_HISTORY = re.compile(r"hist(ory)?|seq(uence)?|recent|last|past|prev(ious)?|clicked|viewed|bought")
_WEIGHT = re.compile(r"(weight|wt|value|val|score|rating|count|freq)s?")
_VERSION = re.compile(r"(app|os)?versions?|ver|build|firmware|sdk")
_GENERIC = {"id", "ids", "list", "history", "hist", "seq", "sequence"}
_FEWEST_CODE_COLUMNS = 4
_MOST_GAPS = 0.3
_SERIAL_IDS = 100_000  # Below this, two columns can have the same values by chance.
_LENGTHS = (50, 200)


def reconsidered(name: str, guess: Guess, sample: Sample, labels: Doubles) -> Guess:
    """Change a guess that was made from a column's cells alone, if the labels refute it."""
    if guess.by_spread and has_trend(sample.numbers(name), labels):
        return Guess(Number(), "integers whose size tells the label", guess.profile)
    cells = guess.profile
    if not isinstance(guess.feature, Number) or not cells or not cells.has_fractions:
        return guess
    if guess.feature.separator or not all(is_text(plain(p).type) for p in sample.cells(name)):
        return guess
    numbers = cells.numbers[cells.matches(r"\d\.\d*[1-9]0*$")]
    if len(np.unique(numbers)) == len(numbers) or (spellings := sample.text(name)) is None:
        return guess
    codes, named = spellings.dictionary_encode().indices.to_numpy(), words_of(name)[-1:]
    if any(map(_VERSION.fullmatch, named)) or values_differ(codes, sample.numbers(name), labels):
        return Guess(Id(), "spellings such as 1.1 and 1.10 differ", cells)
    return guess


def find_codes(guesses: Mapping[str, Guess]) -> dict[str, Guess]:
    """Find columns of ids from one vocabulary: each one's integers start where another's end."""
    ranges = sorted(
        (cells.numbers.min(), cells.numbers.max(), name)
        for name, (feature, _, cells, _) in guesses.items()
        if isinstance(feature, Id | Number) and cells and cells.numeric_share == 1
        if not cells.has_fractions
    )
    gaps = [after[0] - before[1] for before, after in itertools.pairwise(ranges)]
    if len(ranges) < _FEWEST_CODE_COLUMNS or min(gaps) < 1 or 2 * gaps.count(1) < len(gaps):
        return {}
    numbers = [name for *_, name in ranges if isinstance(guesses[name].feature, Number)]
    return dict.fromkeys(numbers, Guess(Id(), "integers in a range that no other column uses"))


def find_weights(guesses: Mapping[str, Guess], sample: Sample) -> Iterator[tuple[str, str]]:
    """Each list of ids with the list of numbers, if any, that runs beside it in every row."""
    readable = {name: guess.feature for name, guess in guesses.items() if guess.profile}
    lists = {name: mark for name in readable if (mark := getattr(readable[name], "separator", ""))}
    weights = [name for name in lists if _are_weights(name, guesses[name], lists[name])]
    if not weights:
        return
    lengths = {name: sample.lengths(name, mark) for name, mark in lists.items()}
    for name, mark in lists.items():
        if isinstance(ids := readable[name], IdList) and not ids.weighted and name not in weights:
            same = (each for each in weights if lists[each] == mark)
            beside = [each for each in same if _mostly_equal(lengths[each], lengths[name])]
            if beside:
                yield name, max(beside, key=lambda each: _named_alike(name, each))


def _mostly_equal(one: Ints, other: Ints) -> bool:
    """Whether two columns' lists are mostly as long. A missing item shortens its list."""
    return len(one) == len(other) and bool((one == other).mean() >= 0.9)


def _are_weights(name: str, guess: Guess, separator: str) -> bool:
    """Whether a column of lists is named like weights, and has no negative number."""
    if not any(map(_WEIGHT.fullmatch, words_of(name)[-1:])) or not guess.profile:
        return False
    items = guess.profile.items(separator)[0]
    return items.numeric_share == 1 and not (items.numbers < 0).any()


def find_histories(
    spec: FeatureSpec, lists: list[str], sample: Batch, kept: Collection[str]
) -> dict[str, Guess]:
    """Make each list of a `kept` feature's ids a sequence on that feature's table."""
    found: dict[str, Guess] = {}
    ids = [name for name in kept if isinstance(spec.features[name], Id)]
    names, tables = spec.keyed, spec.tables
    wanted = [*ids, *lists] if lists else []
    shares = {name: _shares(sample.bag(names.index(name))[0]) for name in wanted}
    for name in lists:
        matches = [(_match(name, other, shares[name], shares[other]), other) for other in ids]
        score, target = max(matches, key=lambda match: match[0], default=(0, ""))
        if score:
            longest = int(np.diff(sample.bounds(names.index(name))).max())
            length = min(max(longest, _LENGTHS[0]), _LENGTHS[1])
            changes = {"table": tables[target], "pooling": "sequence", "max_length": length}
            reason = f"lists of the ids of {target}; the last {length} count"
            found[name] = Guess(spec.features[name].model_copy(update=changes), reason)
    return found


def find_aligned(chosen: Mapping[str, Guess], spec: FeatureSpec, sample: Batch) -> dict[str, Guess]:
    """Group the sequences of the same events: those that are about as long in every row."""
    lists = {n: g.feature for n, g in chosen.items() if isinstance(g.feature, IdList)}
    lengths = {
        name: np.diff(sample.bounds(spec.keyed.index(name)))
        for name, feature in lists.items()
        if feature.pooling == "sequence"
        and (feature.aligned or "aligned" not in feature.model_fields_set)
    }
    groups = {name: group for name in lengths if (group := lists[name].aligned)}
    for one, other in itertools.combinations(sorted(lengths, key=lambda n: n not in groups), 2):
        ours, theirs = lengths[one], lengths[other]
        if np.abs(ours - theirs).sum() < _MOST_GAPS * np.maximum(ours, theirs).sum():
            groups.setdefault(other, groups.setdefault(one, one))
    return {
        name: chosen[name]._replace(feature=lists[name].model_copy(update={"aligned": group}))
        for name, group in groups.items()
    }


def _shares(keys: Ints) -> tuple[Ints, np.ndarray]:
    distinct, counts = np.unique(keys, return_counts=True)
    return distinct, counts / max(len(keys), 1)


def _match(
    name: str, other: str, ours: tuple[Ints, np.ndarray], theirs: tuple[Ints, np.ndarray]
) -> float:
    """Score how likely a list holds a column's ids. Shared small integers alone score 0."""
    common, i, j = np.intersect1d(ours[0], theirs[0], assume_unique=True, return_indices=True)
    overlap = float(np.sqrt(ours[1][i] * theirs[1][j]).sum())  # Bhattacharyya's coefficient.
    if overlap >= 0.15 and _named_alike(name, other):
        return 1 + overlap
    if overlap < 0.3:
        return 0
    telling = np.median(np.abs(common.astype(np.float64))) > _SERIAL_IDS
    return overlap if telling or any(map(_HISTORY.fullmatch, words_of(name))) else 0


def _named_alike(one: str, other: str) -> bool:
    """Whether two names share a stem, as `hist_cates` and `category_id` do."""
    ours, theirs = (
        {w[:4].rstrip("s") for w in words_of(n) if w not in _GENERIC} for n in (one, other)
    )
    return bool(ours & theirs)
