"""Finds the keys of side tables, and joins their raw cells to the sample of a log."""

import dataclasses
import re
import warnings
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail._core import features as core
from longtail.data.cells import as_text, is_text, plain, taken
from longtail.data.chunk import Chunk, shown
from longtail.data.context.records import Mask
from longtail.data.context.sides import Side
from longtail.data.context.spec import HISTORY, Join, SideTable, own_settings
from longtail.data.features.encoder import Encoder
from longtail.data.formats.reader import folded
from longtail.data.inference.columns import ROW_INDEX
from longtail.data.inference.event_time import could_be_a_time
from longtail.data.inference.sample import Sample
from longtail.data.options import DataOptions
from longtail.data.source import Source
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.table.keys import KeyArray
from longtail.wording import listed, suggest

LOW_MATCH = 0.9

_NUMBERED = re.compile(r"column_\d+")  # In a file with no header.
_NOISE = r"[.,]0+$|[^\pL\d]"
_PREFIX = r"^\pL*0*(\d)"
_MOST_UNMATCHED = 10_000
_FEW_RESPELT = 0.005

Joining = tuple[SideTable, Source | Join]
"""A table to join, and its data; or else the join of a warm start that has it stored."""


def open_sides(options: DataOptions, log: Source, tables: Sequence[Joining]) -> list[Side | Join]:
    """Finds each table's key, which may be a column of an earlier one, and names its columns.

    A column that the log has too is the same column. One that would be mistaken for another, such
    as the label, the time or another table's, is named `KEY.COLUMN`.
    """
    sides: list[Side | Join] = []
    for table, source in tables:
        if isinstance(source, Join):
            sides.append(source)
            continue
        key = _key(table, source, log, [n for side in sides for n in side.columns], options.labels)
        own = table.key_in(source, key)
        others = [n for n in source.columns if n != own and not ROW_INDEX.fullmatch(n)]
        sides.append(Side(source, key, own, {log.find(name) or name: name for name in others}))
    named = (*options.targets.columns, options.user, options.item, HISTORY)
    reserved = {folded(name) for name in named if name}
    every = [folded(name) for side in sides for name in side.columns]

    def is_taken(name: str, side: Side) -> bool:
        if folded(name) in {*reserved, folded(side.key)} or every.count(folded(name)) > 1:
            return True
        return bool(log.find(name) and (could_be_a_time(name) or _NUMBERED.fullmatch(name)))

    for number, side in enumerate(sides):
        if isinstance(side, Side):
            columns = side.columns.items()
            renamed = {f"{side.key}.{n}" if is_taken(n, side) else n: own for n, own in columns}
            sides[number] = dataclasses.replace(side, columns=renamed)
    _check_distinct(sides, log)
    return sides


def _key(
    table: SideTable, source: Source, log: Source, joined: Sequence[str], labels: Sequence[str]
) -> str:
    def find(name: str) -> str | None:
        return log.find(name) or next((n for n in joined if folded(n) == folded(name)), None)

    if table.key:
        if key := find(table.key):
            return key
        hint = suggest(table.key, [*log.columns, *joined])
        raise InvalidValueError(f"{log} has no column {table.key!r} to join {source} on; {hint}")
    names = [n for n in source.columns if not ROW_INDEX.fullmatch(n)]
    shared = [*filter(None, map(log.find, names))] or [*filter(None, map(find, names))]
    if len(keys := [name for name in shared if name not in map(log.find, labels)]) == 1:
        return keys[0]
    found = f"both have {listed(keys)}" if keys else "have no column in common (an index is none)"
    raise InvalidValueError(
        f"{log} and {source} {found}; name the key with --join KEY=FILE, or with KEY:COLUMN=FILE "
        "if the table calls it otherwise"
    )


def _check_distinct(sides: Sequence[Side | Join], log: Source) -> None:
    seen: set[str] = set()
    for side in sides:
        if not log.find(side.key) and side.key not in seen:
            raise InvalidValueError(f"{log} has no column {side.key!r}, which a join is on")
        if both := sorted(seen & side.columns.keys()):
            raise InvalidValueError(
                f"two tables that are joined on {side.key!r} have {both[0].rpartition('.')[2]!r}; "
                "rename it in one, or join the table once"
            )
        seen |= side.columns.keys()


@own_settings()
def attach(sample: Sample, side: Side, columns: Sequence[str]) -> str:
    """Adds a table's columns to the sample's rows, and says how well the keys match."""
    keys, present = map(
        np.concatenate,
        zip(*(_keys(c, side.key, sample.origin(side.key)) for c in sample.chunks), strict=True),
    )
    wanted, which = np.unique(keys, return_inverse=True)
    places, parts, rows = np.full(len(wanted), -1), list[Chunk](), 0
    for chunk in side.chunks([side.key, *columns]):
        own, has = _keys(chunk, side.key, side)
        at = wanted.searchsorted(own).clip(max=len(wanted) - 1)
        hits = np.flatnonzero(has & (wanted[at] == own) & (places[at] < 0))
        places[at[hits]] = sum(map(len, parts)) + np.arange(len(hits))
        parts.append(Chunk(taken(chunk.cells, hits), decimal=chunk.decimal))
        rows += len(chunk)
    if not rows:
        raise InvalidValueError(f"{side} has no rows; there is nothing to join")
    matched = present & (places[which] >= 0)
    share = float(matched.sum() / max(present.sum(), 1))
    _check_matches(sample, side, present & ~matched, share)
    chosen = pa.array(places[which], mask=~matched)
    if mark := next(filter(None, (part.decimal for part in parts)), None):
        sample.assume(sample.decimal or mark)
    cells = {name: _cells(parts, name, sample).take(chosen) for name in columns}
    sample.add_columns(cells, side)
    return f"Joined {side} on {side.key}: {rows:,} rows, which match {share:.1%} of the log's"


def _keys(chunk: Chunk, column: str, owner: object) -> tuple[KeyArray, Mask]:
    """Each row's key, and whether it has one."""
    encoder = Encoder(lambda position: [core.id(position(column), None, False, None)])
    found, offsets, *_, bad = encoder(Chunk(chunk.cells.select([column]), decimal=chunk.decimal))
    keys, present = np.zeros(len(chunk), np.int64), np.diff(offsets) > 0
    if 2 * len(bad) > len(chunk):
        raise InvalidValueError(
            f"{owner} has the {column} {shown(str(chunk.cells[column][bad[0][0]]))}, of the type "
            f"{chunk.cells[column].type}; a key is a whole number or text, so write it as one"
        )
    keys[present] = found
    return keys, present


def _cells(parts: Sequence[Chunk], column: str, sample: Sample) -> pa.Array:
    """Joins a column's parts. Numbers with another decimal mark than the sample's are read now."""
    arrays = [plain(part.cells[column]) for part in parts]
    cells = pa.concat_arrays(
        arrays if len({a.type for a in arrays}) == 1 else [*map(as_text, arrays)]
    )
    if not is_text(cells.type) or (mark := parts[0].decimal) in (None, sample.decimal):
        return cells
    encoder = Encoder(lambda position: [core.exact(position(column), None, "")])
    numbers = encoder({column: cells}, mark)[0].view(np.float64)
    marked = pc.match_substring(cells, mark).fill_null(False).to_numpy(False)
    are_numbers = marked.any() and np.isnan(numbers[marked]).mean() < 0.05
    return pa.array(numbers, from_pandas=True) if are_numbers else cells


def _check_matches(sample: Sample, side: Side, unmatched: Mask, share: float) -> None:
    """Names keys that are spelt another way, and a low rate. No match at all is an error."""
    if share > 1 - _FEW_RESPELT:
        return
    texts = sample.text(side.key)
    ours = pa.array([], pa.large_string()) if texts is None else texts.filter(unmatched)
    ours = ours[:: len(ours) // _MOST_UNMATCHED + 1]
    first, twin, twins = _respelt(ours, side)
    respelt = twins * (1 - share)
    if twin and (respelt >= _FEW_RESPELT or not share):
        problem = (
            f"{respelt:.0%} of its keys are written another way there, as {shown(twin[0])} is "
            f"{shown(twin[1])}; keys are compared exactly, so write them one way in both"
        )
    elif share < LOW_MATCH:
        example = f", such as {shown(ours[0].as_py())}," if len(ours) else ""
        problem = (
            f"the other keys{example} are not among the table's, such as {shown(first)}; check "
            "that it is the right table, and the right key"
        )
    else:
        return
    message = f"{side} has the {side.key} of {share:.0%} of the log's rows: {problem}"
    if not share:
        raise InvalidValueError(message)
    warnings.warn(message, LongtailWarning, stacklevel=2)


def _respelt(ours: pa.Array, side: Side) -> tuple[object, tuple[str, str] | None, float]:
    """The table's first key; one of ours with its twin there; and the share that have a twin."""
    tidy, first, twin = _tidied(ours), None, None
    found = np.zeros(len(ours), np.bool_)
    for chunk in side.chunks([side.key]):
        first = first or next(iter(chunk.cells[side.key].drop_null()[:1].to_pylist()), None)
        try:
            theirs = as_text(chunk.cells[side.key])
        except pa.ArrowInvalid:  # Bytes have no spelling.
            break
        at = pc.index_in(tidy, _tidied(theirs)).fill_null(-1).to_numpy()
        found |= at >= 0
        if twin is None and len(rows := np.flatnonzero(at >= 0)):
            twin = ours[rows[0]].as_py(), theirs[at[rows[0]]].as_py()
    return first, twin, float(found.sum() / max(len(found), 1))


def _tidied(keys: pa.Array) -> pa.Array:
    """Without case, marks, a prefix of letters or leading zeros: `U-007` and `7.0` are `7`."""
    bare = pc.replace_substring_regex(pc.utf8_lower(keys), _NOISE, "")
    return pc.replace_substring_regex(bare, _PREFIX, r"\1", max_replacements=1)
