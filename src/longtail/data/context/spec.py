"""Which features a model looks up by a row's keys. It is stored with the model."""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from pydantic import model_validator

from longtail.data.chunk import DecimalMark
from longtail.data.features import Cross, Feature, FeatureSpec, Id, IdList, Number, Targets
from longtail.data.formats.options import Reading
from longtail.data.source import Data, Source
from longtail.errors import InvalidValueError
from longtail.settings import Location, Settings
from longtail.wording import listed

HISTORY = "history"
MOST_SEEN = 5000
"""How many of a user's latest items a next-item model keeps from recommending again."""
LAYOUT = {"default_header", "default_separator", "default_decimal"}

_KEYED = re.compile(r"([^/\\=:]+)(?::([^/\\=:]+))?=(.+)", re.DOTALL)


class SideTable(Reading):
    """A table to join, written `FILE`, `KEY=FILE` or `KEY:COLUMN=FILE`, or as a section.

    Attributes:
        path: None for a frame.
        key: the log's column to join on; by default the one that both have.
        column: the table's own name for it.
    """

    path: Location | None = None
    key: str | None = None
    column: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return cls.parsed(given)

    @staticmethod
    def parsed(given: Any) -> Any:
        """Turns the text of a flag into the keys of a section."""
        if not isinstance(given, str | os.PathLike):
            return given
        keyed = _KEYED.fullmatch(text := os.fspath(given))
        if not keyed or os.path.exists(text):
            return {"path": text}
        return {"key": keyed[1], "column": keyed[2], "path": keyed[3]}

    @property
    def reading(self) -> Reading:
        return Reading(**{name: getattr(self, name) for name in Reading.model_fields})

    @property
    def is_gone(self) -> bool:
        """Whether it names a local file or folder that is not there."""
        return bool(
            self.path
            and "://" not in self.path
            and not (os.path.exists(self.path) or glob.glob(self.path))
        )

    def open(self, data: Data, earlier: "Join | None", *, skip_bad_rows: bool) -> Source:
        """Opens an edition of the table, to be read as that of an `earlier` join was."""
        found = earlier.model_dump(include=LAYOUT, exclude_none=True) if earlier else {}
        if self.column and not self.header and "default_header" not in found:
            found["labels"] = (
                self.column,
            )  # As a log's label does, it tells if there is a header.
        with own_settings():
            source = Source(
                data, self.reading.model_copy(update=found), skip_bad_rows=skip_bad_rows
            )
            source.find_all_columns()
        return source

    def key_in(self, source: Source, key: str) -> str:
        """Finds the table's own column for the log's `key`: its namesake, or else `id`."""
        name = self.column or (key if source.find(key) or not source.find("id") else "id")
        source.require([name])
        return source.find(name) or name


class Join(Settings):
    """A side table, as a model reads it.

    Attributes:
        columns: those that are used, each by the model's name for it and then the table's own.
        keeps_text: whether its records have the text of their ids.
        default_header, default_separator, default_decimal: what training found of its files, with
            which newer editions are read. `Reading` explains them.
    """

    key: str
    columns: dict[str, str]
    keeps_text: bool = False
    default_header: tuple[str, ...] | None = None
    default_separator: str | None = None
    default_decimal: DecimalMark | None = None


class History(Settings):
    """The columns that events are made from.

    Attributes:
        ride_along: the joined ids of the item that have a list of their own, beside the history.
    """

    user: str
    item: str
    time: str
    time_format: str | None = None
    ride_along: tuple[str, ...] = ()

    @property
    def clock(self) -> Targets:
        """Reads a row's time alone."""
        return Targets(time=self.time, time_format=self.time_format, subsecond=True)


class ContextSpec(Settings):
    """A model's joins and history. Without either, it is false.

    Attributes:
        catalogue: whether the items are listed too, as those of a next-item model are.
    """

    joins: tuple[Join, ...] = ()
    history: History | None = None
    catalogue: bool = False

    def __bool__(self) -> bool:
        return bool(self.joins or self.history)

    @property
    def tables(self) -> int:
        """How many tables of records it has."""
        return len(self.joins) + bool(self.history) + self.catalogue

    @property
    def lists(self) -> list[str]:
        """The features that the history gives."""
        return [HISTORY, *map(riding, self.history.ride_along)] if self.history else []

    @property
    def columns(self) -> list[str]:
        """The columns that it supplies, and that rows therefore need not have."""
        return [*(name for join in self.joins for name in join.columns), *self.lists]

    @property
    def keys(self) -> list[str]:
        """The columns of ids that it goes by."""
        events = (self.history.user, self.history.item) if self.history else ()
        return list(dict.fromkeys([*(join.key for join in self.joins), *events]))

    def carried(self, has: Callable[[str], object]) -> tuple[str, ...]:
        """Those of `columns` that some rows have themselves."""
        return tuple(filter(has, self.columns))

    def expanded(self, spec: FeatureSpec) -> FeatureSpec:
        """Adds a feature for each key, and for each part of a cross that has none of its own.

        A cross of looked-up columns is then made from its parts' keys, wherever those come from.
        """
        features: dict[str, Feature] = dict(spec.features)
        features |= dict(self.filters(spec).values())
        features |= {key_feature(column): Id(column=column) for column in self.keys}
        for name in self.crosses(spec):
            features |= dict(parts_of(spec, name))
        return FeatureSpec(features=features)

    def filters(self, spec: FeatureSpec) -> dict[str, tuple[str, Feature]]:
        """Gives, by column, the feature that `where` goes by, and its name.

        A model's own feature may read two values alike, and then a plainer one is stored too.
        """
        found: dict[str, tuple[str, Feature]] = {}
        item = self.history.item if self.history and self.catalogue else None
        for name in features_of(item, spec, self.joins) if item else ():
            column, one = spec.columns_of(name)[0], spec.features[name]
            if isinstance(one, Id | IdList | Number) and column not in found:
                plain = _plain(one, column) if column != item else None
                found[column] = (f"{column}, as written", plain) if plain else (name, one)
        return found

    def crosses(self, spec: FeatureSpec) -> list[str]:
        """The crosses that read a column which is looked up."""
        every = (name for name, one in spec.features.items() if isinstance(one, Cross))
        return [name for name in every if {*self.columns} & {*spec.columns_of(name)}]

    def stored(self, spec: FeatureSpec) -> list[FeatureSpec]:
        """For each join, the features that its records hold."""
        every, found = self.expanded(spec), [dict[str, Feature]() for _ in self.joins]
        supplied = {*self.columns}
        for name, feature in every.features.items():
            if isinstance(feature, Cross) or name in self.lists:
                continue
            if supplied.isdisjoint(read := every.columns_of(name)):
                continue
            owners = [n for n, join in enumerate(self.joins) if join.columns.keys() >= {*read}]
            if not owners:
                raise InvalidValueError(
                    f"the feature {name!r} reads {listed(read)}, but only a cross may mix a side "
                    "table's columns with others, or read the history; remove that feature"
                )
            found[owners[0]][name] = feature
        return [FeatureSpec(features=features) for features in found]


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Adds to an error about a side table, if it names a setting that is the log's alone."""
    try:
        yield
    except InvalidValueError as error:
        if named := re.search(r"data\.(encoding|header)", str(error)):
            raise InvalidValueError(
                f"{error}\nA side table has settings of its own, so in place of --join, say "
                f"""--set 'data.join=[{{path="FILE", key="KEY", {named[1]}=...}}]'"""
            ) from None
        raise


def features_of(column: str, spec: FeatureSpec, joins: Collection[Join]) -> tuple[str, ...]:
    """Names the features that read only a column, and what is joined to it."""
    columns = {column}
    for join in joins:
        columns.update(join.columns if join.key in columns else ())
    return tuple(name for name in spec.features if columns >= {*spec.columns_of(name)})


def _plain(feature: Id | IdList | Number, column: str) -> Feature | None:
    """Makes a feature with a last key for each value, unless this is one."""
    if isinstance(feature, Number):
        same = feature.model_dump(include={"float64", "separator"})
        return Number(column=column, normalize=False, boundaries=(), codes=True, **same)
    lossless = {"default": None} | (
        {"usual": False} if isinstance(feature, Id) else {"max_length": None}
    )
    if all(getattr(feature, key) is value for key, value in lossless.items()):
        return None
    own = {"pooling": "sum", "aligned": False} if isinstance(feature, IdList) else {}
    return feature.model_copy(update=lossless | own | {"column": column, "table": None})


def riding(feature: str) -> str:
    """Names the list that has a joined id of each item in the history."""
    return f"{HISTORY}.{feature}"


def key_feature(column: str) -> str:
    """Names the feature that reads a column as plain keys. No model sees it."""
    return f"{column}, as a key"


def parts_of(spec: FeatureSpec, cross: str) -> Iterator[tuple[str, Feature]]:
    """Yields the features whose keys a cross combines. A cross counts even a `usual` value."""
    for part in getattr(spec.features[cross], "columns"):  # noqa: B009
        feature = spec.features.get(part)
        if feature is None:
            yield key_feature(part), Id(column=part)
        elif getattr(feature, "usual", False) is False:
            yield part, feature
        else:
            changes = {"usual": False, "column": spec.columns_of(part)[0]}
            yield f"{part}, in a cross", feature.model_copy(update=changes)
