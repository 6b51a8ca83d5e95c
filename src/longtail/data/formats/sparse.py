"""libsvm's `label index:value ...` and libffm's `label field:index:value ...`."""

import collections
import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail._core import features as core
from longtail.data.chunk import BadRows, Chunk, shown
from longtail.data.formats.decode import TextStream
from longtail.data.formats.lines import Block, LineReader
from longtail.data.formats.places import natural_order
from longtail.data.formats.reader import Declared, Part
from longtail.data.kinds import Feature, Id, IdList, Number

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_ENTRIES = {
    "libsvm": rf"(?:\d+:{_NUMBER}|qid:\w+)",
    "libffm": rf"\w+:[^\s:|]+:{_NUMBER}",
}
_FORMS = {"libsvm": "index:value", "libffm": "field:index:value"}
_LABEL = rf"{_NUMBER}(?:,{_NUMBER})*"
_GROUP = {"libsvm": "features", "libffm": r"field_\w+"}
_COMMENT = r"(?:^|\s)#.*"
_JUDGED_LINES = 20
_MOST_NUMBERS = 1000  # In one field. The values of more indices than this are weights.
_DENSE = 0.1  # So are the values of indices that, on average, are in fewer of the rows than this.


def sparse_format(head: bytes) -> str | None:
    """Name the format that the first line is in, and most of those after it."""
    text = b"\n".join(head.splitlines()[: 10 * _JUDGED_LINES]).decode(errors="replace")
    lines = [line.split() for line in re.sub(_COMMENT, "", text).split("\n") if line.strip()]
    entries = [words[bool(re.fullmatch(_LABEL, words[0])) :] for words in lines[:_JUDGED_LINES]]
    for format, pattern in _ENTRIES.items():
        fits = [all(re.fullmatch(pattern, word) for word in each) for each in entries if each]
        if fits and fits[0] and 2 * sum(fits) > len(fits):
            return format
    return None


class _Field(NamedTuple):
    """One field's entries in a block of rows, in the order of the rows."""

    rows: NDArray[np.int64]
    indices: pa.Array
    texts: pa.Array
    values: NDArray[np.float64]

    def take(self, chosen: NDArray[np.intp]) -> "_Field":
        indices, texts = self.indices.take(chosen), self.texts.take(chosen)
        return _Field(self.rows[chosen], indices, texts, self.values[chosen])


@dataclasses.dataclass
class _Usage:
    """How a file uses a field. An entry is valued if its value is not 1."""

    has_lists: bool = False
    valued: dict[str, None] = dataclasses.field(default_factory=dict)
    valued_entries: int = 0
    valued_rows: int = 0

    def add(self, field: _Field) -> None:
        self.has_lists |= not np.diff(field.rows).all()
        valued = field.take(np.flatnonzero(field.values != 1))
        self.valued_entries += len(valued.rows)
        self.valued_rows += len(np.unique(valued.rows))
        if len(self.valued) <= _MOST_NUMBERS:
            self.valued |= dict.fromkeys(valued.indices.unique().to_pylist())

    def features(self, name: str) -> dict[str, Feature]:
        """The columns that hold the field. Each index counts, so lists are summed."""
        count = len(self.valued)
        if count > _MOST_NUMBERS or self.valued_entries < _DENSE * count * self.valued_rows:
            return {f"weighted_{name}": IdList(separator="|", pooling="sum", weight_separator=":")}
        listed = self.has_lists or name == "features"
        ids = IdList(separator="|", pooling="sum") if listed else Id()
        return {name: ids, **{f"{name}.value_{index}": Number() for index in self.valued}}


class SparseFile(LineReader):
    """Each line has only its entries that are not zero. All of libsvm's are one field, `features`.

    A field's values are numbers of their own, or else weights. `columns` offers what suits this
    file, but either can be asked for, so that any file is read as the training data was.
    """

    _splitter: core.Csv
    decimal = "."

    def __init__(self, stream: TextStream, head: bytes, start: int, format: str) -> None:
        super().__init__(stream)
        self._start, self._format = start, format
        self._splitter = core.Csv("\0", 1, b"", False)  # A whole line is one cell.
        entry = _ENTRIES[format]
        self._line = rf"^(?:{_LABEL}|{entry})(?:\s+{entry})*\s*$"
        self._column = re.compile(rf"(weighted_)?({_GROUP[format]})(?:\.value_(.+))?")
        self.columns, self._labelled, self._saw_all = [], False, False
        self._usages: dict[str, _Usage] = collections.defaultdict(_Usage)
        self._survey(np.frombuffer(head, np.uint8))

    def find_all_columns(self, part: Part | None = None) -> None:
        """Look at the entries of every block, or of a part of each."""
        if not self._saw_all:
            self._saw_all = part is None
            with self.stream.open() as (stream, _):
                for block, _line in self._blocks_of(stream):
                    self._survey(self._within(block, part(len(block)))[0] if part else block)

    def spellings(self, name: str) -> list[str]:
        return [name] if self._column.fullmatch(name) else super().spellings(name)

    def _hint(self) -> str | None:
        if not self._labelled:
            return f"it is in {self._format} format, with no labels"
        others = ", ".join(map(repr, self.columns[1:4])) + " and so on" * (len(self.columns) > 4)
        return f"it is in {self._format} format, so its columns are 'label', {others}"

    def _split(self, block: Block, own: list[str]) -> tuple[Any, ...]:
        return self._splitter.split(block, [0] * bool(own))

    def _survey(self, block: Block) -> None:
        labels, fields = self._entries(self._lines(block, 1).cells.column(0))
        self._labelled |= labels.null_count < len(labels)
        for name, field in fields.items():
            self._usages[name].add(field)
        features: dict[str, Feature] = {}
        for name, usage in self._usages.items():
            features |= {name: Id()} if name == "qid" else usage.features(name)
        reason = f"the {self._format} format"
        self.declared = {name: Declared(feature, reason) for name, feature in features.items()}
        self.columns = ["label"] * self._labelled + sorted(features, key=natural_order)

    def _lines(self, block: Block, first_line: int) -> Chunk:
        """The well-formed lines without their comments, as one column."""
        chunk = super()._chunk(block, ["entries"], first_line)
        lines = chunk.cells.column(0)
        if (block == ord("#")).any():
            lines = pc.replace_substring_regex(lines, _COMMENT, "")
        good = pc.match_substring_regex(lines, self._line).to_numpy(False)
        kept = np.flatnonzero(good)
        bad = np.flatnonzero(~good & pc.not_equal(lines, "").to_numpy(False))
        messages = (f"{chunk.locate(int(row))}: {self._fault(lines[row].as_py())}" for row in bad)
        malformed = chunk.malformed + BadRows.of(len(bad), messages)
        places = kept.searchsorted([*chunk.malformed_at, *bad[: len(malformed.examples)]])
        return Chunk(
            pa.record_batch([lines.take(kept)], ["entries"]),
            lambda row: chunk.locate(int(kept[row])),
            self.decimal,
            malformed,
            tuple(places[: len(malformed.examples)].tolist()),
        )

    def _fault(self, line: str) -> str:
        words = line.split() or [line]
        entries = words[bool(re.fullmatch(_LABEL, words[0])) :]
        word = next((w for w in entries if not re.fullmatch(_ENTRIES[self._format], w)), line)
        return (
            f"{shown(word)} is not {self._format}'s {_FORMS[self._format]}; fix or remove the row"
        )

    def _entries(self, lines: pa.Array) -> tuple[pa.Array, dict[str, _Field]]:
        """Each row's label or a null, and by field the entries that are not zero."""
        words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
        parts = pc.split_pattern(words.flatten(), ":")
        starts, flat = parts.offsets.to_numpy(), parts.flatten()
        is_entry, firsts = np.diff(starts) > 1, words.offsets.to_numpy()[:-1]
        labels = flat.take(pa.array(starts[firsts], mask=is_entry[firsts]))
        rows, ends = pc.list_parent_indices(words).to_numpy()[is_entry], starts[1:][is_entry]
        indices, texts = flat.take(ends - 2), flat.take(ends - 1)
        if self._format == "libffm":
            coded = flat.take(ends - 3).dictionary_encode()
            codes = coded.indices.to_numpy()
            names = [f"field_{each}" for each in coded.dictionary.to_pylist()]
        else:
            is_query = pc.equal(indices, "qid")
            codes, names = is_query.to_numpy(False).astype(np.int32), ["features", "qid"]
            indices, texts = pc.if_else(is_query, texts, indices), pc.if_else(is_query, "1", texts)
        every = _Field(rows, indices, texts, texts.cast(pa.float64()).to_numpy())
        order = np.argsort(codes, kind="stable")
        order = order[every.values[order] != 0]
        groups = np.split(order, codes[order].searchsorted(range(1, len(names))))
        return labels, {n: every.take(g) for n, g in zip(names, groups, strict=False) if len(g)}

    def _chunk(self, block: Block, own: list[str], first_line: int) -> Chunk:
        chunk = self._lines(block, first_line)
        labels, fields = self._entries(chunk.cells.column(0))
        cells, lists = {"label": labels.fill_null("")}, {}
        numbers = collections.defaultdict[str, list[str]](list)
        for name in (name for name in own if name != "label"):
            found = self._column.fullmatch(name)
            weighted, group, index = found.groups() if found else (None, name, None)
            if index:
                numbers[group].append(index)
            else:
                field = fields.get(group, _NO_ENTRIES)
                cells[name], lists[name] = _ids(field, len(chunk), weighted=bool(weighted))
        for group, indices in numbers.items():
            values = _numbers(fields.get(group, _NO_ENTRIES), len(chunk), indices)
            cells |= {f"{group}.value_{i}": v for i, v in zip(indices, values, strict=True)}
        batch = pa.record_batch([cells[name] for name in own], own)
        return dataclasses.replace(chunk, cells=batch, lists=lists)


_NO_TEXT = pa.array([], pa.string())
_NO_ENTRIES = _Field(np.empty(0, np.int64), _NO_TEXT, _NO_TEXT, np.empty(0))


def _ids(field: _Field, rows: int, *, weighted: bool) -> tuple[pa.Array, NDArray[np.intp]]:
    """Each row's indices as `3|7` or `3:0.5|7:2`, and the rows that have several."""
    offsets = field.rows.searchsorted(np.arange(rows + 1)).astype(np.int32)
    items = field.indices
    if weighted:
        items = pc.binary_join_element_wise(items, field.texts, ":")
    cells = pc.binary_join(pa.ListArray.from_arrays(offsets, items), "|")
    return cells, np.flatnonzero(np.diff(offsets) > 1)


def _numbers(field: _Field, rows: int, indices: list[str]) -> NDArray[np.float64]:
    """(indices, rows): each index's value in each row, which is 0 where it is left out."""
    which = pc.index_in(field.indices, pa.array(indices)).fill_null(len(indices)).to_numpy()
    values = np.zeros((len(indices) + 1, rows))
    np.add.at(values, (which, field.rows), field.values)
    return values[:-1]
