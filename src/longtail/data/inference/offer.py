"""All the columns that a model could have: the log's, its side tables', and the history."""

from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa

from longtail.data.context.sides import Side
from longtail.data.context.spec import HISTORY, LAYOUT, Join, riding
from longtail.data.features import Feature, FeatureSpec, Id, IdList
from longtail.data.formats.reader import Part, folded
from longtail.data.inference import joining
from longtail.data.inference.columns import matching
from longtail.data.inference.guess import Guess
from longtail.data.inference.joining import Joining
from longtail.data.inference.sample import Sample
from longtail.data.options import DataOptions
from longtail.data.source import Source
from longtail.errors import InvalidValueError
from longtail.settings import overridden
from longtail.wording import listed, suggest

_LENGTH, _EVENTS_LENGTH = 50, 200
_MOST_RIDING = 4  # Each costs as many lookups as the history does.

Features = Mapping[str, Feature]


class Offer:
    """Stands in for the log while features are inferred, as if all had been joined beforehand.

    Attributes:
        options: the given ones, with the user and the item as the log spells them.
        notes: what to tell the user of the joins, once there is a sample.
    """

    def __init__(self, log: Source, options: DataOptions, tables: Sequence[Joining] = ()) -> None:
        self._log, self.notes = log, list[str]()
        self._roles = {r: getattr(options, r) for r in ("user", "item") if getattr(options, r)}
        log.require(list(self._roles.values()))
        self._roles = {role: log.find(name) or name for role, name in self._roles.items()}
        self.options = options = options.model_copy(update=self._roles)
        self.sides = joining.open_sides(options, log, tables)
        added = [name for side in self.sides for name in side.columns]
        added += [HISTORY] * bool(self._roles and not log.find(HISTORY))
        self._added = {folded(name): name for name in added if not log.find(name)}

    def __str__(self) -> str:
        return str(self._log) + " with its side tables" * bool(self.sides)

    @property
    def columns(self) -> list[str]:
        return [*self._log.columns, *self._added.values()]

    def find(self, name: str) -> str | None:
        return self._log.find(name) or self._added.get(folded(name))

    def require(self, columns: Sequence[str]) -> None:
        self._log.require(self.own(columns))

    def own(self, columns: Collection[str]) -> list[str]:
        """Those that must come from the log."""
        return [name for name in columns if folded(name) not in self._added]

    def narrowed(self, options: DataOptions) -> DataOptions:
        """Adds to `only` the user, the item, the history, and each table that it does not name."""
        if not options.only and not options.is_events:
            return options
        named = {c for n in options.only for c in matching(self.find(n) or n, self.columns)}
        tables = [[n for n in side.columns if not self._log.find(n)] for side in self.sides]
        spared = [name for table in tables if named.isdisjoint(table) for name in table]
        spared += [*self._roles.values(), HISTORY] if self._roles else []
        return options.model_copy(update={"only": (*options.only, *spared)})

    def with_history(self, given: Features, inherited: Features) -> tuple[Features, Features]:
        """Adds the history to the given features. The lists that ride along are made anew later."""
        options = self.options
        if not options.has_history or not options.item:
            return given, inherited
        given, inherited = (
            {name: one for name, one in each.items() if not self._rides(name)}
            for each in (given, inherited)
        )
        item = given.get(options.item) or inherited.get(options.item) or Id()
        own = given.get(HISTORY, IdList())
        if not isinstance(item, Id) or options.item in options.ignore or item.column:
            raise InvalidValueError(
                f"the history is on the table of {options.item!r}, which must be a feature of the "
                "kind 'id'; leave it as one, or pass --ignore history"
            )
        if not isinstance(own, IdList) or own.weighted or own.column:
            raise InvalidValueError(
                "with --user and --item, the feature 'history' is a list of their items; give it "
                "the kind 'id_list', and no column or weights"
            )
        length = getattr(inherited.get(HISTORY), "max_length", None)
        length = length or (_EVENTS_LENGTH if options.is_events else _LENGTH)
        usual = IdList(
            table=item.table or options.item, pooling="sequence", max_length=length, aligned=False
        )
        return {**given, HISTORY: overridden(usual, own)}, inherited

    def named_ids(self, free: Collection[str]) -> dict[str, Guess]:
        """The user and the item are ids, whatever their cells look like."""
        roles = self._roles.items()
        return {name: Guess(Id(usual=False), f"the {role}") for role, name in roles if name in free}

    def sample(self, columns: Sequence[str], part: Part | None) -> Sample:
        """Draws rows from the log, and joins to them. What cannot be read here is left empty."""
        wanted = dict.fromkeys([*columns, *(side.key for side in self.sides)])
        wanted |= dict.fromkeys(self._roles.values())
        sample = Sample(self._log, self.own(wanted), part)
        spelt = {self.find(name): name for name in wanted if folded(name) in self._added}
        for side in self.sides:
            if isinstance(side, Side):
                self.notes.append(joining.attach(sample, side, [*filter(spelt.get, side.columns)]))
            else:
                _add_empty(sample, [*filter(spelt.get, side.columns)])
            if both := [name for name in side.columns if self._log.find(name)]:
                self.notes.append(f"  The log has {listed(both)} too, and its own values count")
        if wrong := [name for own, name in spelt.items() if own != name]:
            raise InvalidValueError(f"there is no column {wrong[0]!r}; {suggest(wrong[0], spelt)}")  # type: ignore[arg-type]
        _add_empty(sample, [HISTORY] * (HISTORY in spelt))
        return sample

    def riders(self, spec: FeatureSpec, sample: Sample, wanted: bool) -> dict[str, Guess]:
        """Makes a list beside the history for each of the item's first few joined ids."""
        options = self.options
        if not options.has_history:
            return {}
        joined = {n for side in self.sides if side.key == options.item for n in side.columns}
        ids = [name for name, one in spec.features.items() if isinstance(one, Id)]
        ids = [name for name in ids if joined.issuperset(spec.columns_of(name))]
        for name in set(options.ride_along or ()) - set(ids):
            hint = suggest(name, ids) if ids else "it has none"
            raise InvalidValueError(
                f"data.ride_along names {name!r}, which is no joined id of the item; {hint}"
            )
        names = ids[: _MOST_RIDING * wanted] if options.ride_along is None else options.ride_along
        _add_empty(sample, [riding(name) for name in names])
        length = getattr(spec.features[HISTORY], "max_length", None)
        return {
            riding(name): Guess(
                IdList(table=spec.tables[name], pooling="sequence", max_length=length),
                f"the {name} of each item in the history",
            )
            for name in names
        }

    def settled(self, options: DataOptions, spec: FeatureSpec) -> DataOptions:
        """Notes in the options which columns come from which table."""
        if options.has_history and not options.time:
            raise InvalidValueError(
                f"a history needs to know which events came first, and {self._log} has no column "
                "that plainly is their time; name one with --time, of times or of any numbers"
            )
        read, joins = {*spec.columns} - {options.time}, list[Join]()
        mark = options.reading.mark
        self.sides = [
            side.as_found(mark) if isinstance(side, Side) else side for side in self.sides
        ]
        for side in reversed(self.sides):
            if not (columns := {n: own for n, own in side.columns.items() if n in read}):
                name = side if isinstance(side, Side) else f"the table on {side.key!r}"
                raise InvalidValueError(f"no column of {name} is a feature; leave out that --join")
            found = side.source.reading if isinstance(side, Side) else side
            joins.insert(0, Join(key=side.key, columns=columns, **found.model_dump(include=LAYOUT)))
            read.add(side.key)
        along = tuple(
            n for n in spec.features if options.has_history and riding(n) in spec.features
        )
        changes = {"joined": tuple(joins), "ride_along": along if options.has_history else None}
        options = options.model_copy(update=changes)
        options.context.stored(spec)  # Refuses a feature that mixes tables.
        return options.model_copy(update={"carried": options.context.carried(self._log.find)})

    def _rides(self, name: str) -> bool:
        return name.startswith(riding("")) and not self._log.find(name)


def _add_empty(sample: Sample, names: Sequence[str]) -> None:
    lacking = [name for name in names if name not in sample.columns]
    sample.add_columns(dict.fromkeys(lacking, pa.nulls(sample.rows, pa.string())), None)
