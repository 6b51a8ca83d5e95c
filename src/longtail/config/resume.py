"""Compares a command's config with that of the run that it resumes, by each key's `OnResume`."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from longtail.config.resolve import with_sides
from longtail.config.run import ResolvedConfig, RunConfig
from longtail.data.inference.columns import by_pattern
from longtail.settings import OnResume, Settings

_Section = TypeVar("_Section", bound=Settings)
_Key = tuple[str, ...]

_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


def differences(stored: RunConfig, config: RunConfig) -> list[str]:
    """Lists the keys that stop `config` from resuming the run, a line each.

    Until `config` is resolved, the keys that it has left to the data are not compared.
    """
    features = by_pattern(config.features, stored.features)
    features = {
        n: f for n, f in features.items() if n in stored.features or n not in stored.data.unused
    }
    config = config.model_copy(update={"features": features})
    was, now = (dict(_flat(each.model_dump(mode="json"))) for each in (stored, config))
    given = dict(_flat(config.model_dump(exclude_unset=True, exclude_none=True)))

    def matters(key: _Key) -> bool:
        if key == ("ray", "address"):  # A work queue's place in the data is not one process's.
            return bool(was[key]) != bool(now[key])
        rule = _rule_of(config, key)
        if rule in (None, OnResume.FREE) or isinstance(config, ResolvedConfig):
            return rule is not OnResume.FREE
        return rule is not OnResume.COMPLETED and key in given

    keys = (key for key in was | now if was.get(key) != now.get(key) and matters(key))
    return [f"{'.'.join(key)}: {_difference(was.get(key), now.get(key))}" for key in keys]


def with_free_changes(stored: ResolvedConfig, config: RunConfig) -> ResolvedConfig:
    """Updates the stored config with `config`'s free keys and its additions to completed ones."""
    stored = _taking(stored, config, OnResume.FREE)
    was, now = stored.data, config.data
    completed = {
        "regression": tuple(dict.fromkeys(was.regression + now.regression)),
        "scales": was.scales | now.scales,
        "rates": was.rates | now.rates,
    }
    asked = stored.model_copy(update={"model": _taking(config.model, stored.model, OnResume.KEPT)})
    model = with_sides(asked).resolved(stored.spec, stored.tasks)
    return stored.model_copy(update={"data": was.model_copy(update=completed), "model": model})


def with_first_choices(stored: ResolvedConfig, config: RunConfig) -> RunConfig:
    """Gives `config` the features, the data options and the kept keys of the stored one."""
    stored = with_urls_of(config, with_free_changes(stored, config))
    changes = {"features": stored.features, "data": stored.data}
    return _taking(config, stored, OnResume.KEPT).model_copy(update=changes)


def with_urls_of(config: RunConfig, stored: ResolvedConfig) -> ResolvedConfig:
    """Gives the stored config `config`'s paths of data, since stored URLs lack their secrets."""
    paths = {name: getattr(config.data, name) for name in ("train", "valid", "join")}
    data = stored.data.model_copy(update=paths)
    return stored.model_copy(update={"data": data})


def _rule_of(settings: object, key: _Key) -> OnResume | None:
    if not key or not isinstance(settings, Settings) or key[0] not in type(settings).model_fields:
        return None
    marks = type(settings).model_fields[key[0]].metadata
    own = next((mark for mark in marks if isinstance(mark, OnResume)), None)
    return own or _rule_of(getattr(settings, key[0]), key[1:])


def _taking(into: _Section, other: Settings, rule: OnResume) -> _Section:
    """Copies `into`, with the values that `other` has for all the keys with this rule."""
    changes = {}
    for name, value in into:
        theirs = getattr(other, name, value)
        if _rule_of(into, (name,)) is rule:
            changes[name] = theirs
        elif isinstance(value, Settings) and isinstance(theirs, Settings):
            changes[name] = _taking(value, theirs, rule)
    return into.model_copy(update={k: v for k, v in changes.items() if v != getattr(into, k)})


def _flat(settings: Mapping[str, Any], above: _Key = ()) -> Iterator[tuple[_Key, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flat(value, (*above, key))
        else:
            yield (*above, key), value


def _difference(was: Any, now: Any) -> str:
    """Words a change of value. Long lists are shown from their first difference on."""
    if isinstance(was, list) and isinstance(now, list):
        same = next(i for i in range(len(was) + 1) if was[i : i + 1] != now[i : i + 1])
        if same >= _SHORT.maxlist:
            return f"after {same} equal items, {_difference(was[same:], now[same:])}"
    before, after = ("not set" if each is None else _SHORT.repr(each) for each in (was, now))
    return f"was {before}, is now {after}"
