"""The base of every group of settings that is stored with a model."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializationInfo,
    ValidationError,
)

from longtail.errors import InvalidValueError
from longtail.files import absolute
from longtail.urls import redacted

WITH_SECRETS = "with secrets"
"""The `context` of a dump that goes to another process, and is never stored or shown."""


def _stored(place: str, info: SerializationInfo) -> str:
    return place if info.context == WITH_SECRETS else redacted(place)


Location = Annotated[
    str, Field(min_length=1), AfterValidator(absolute), PlainSerializer(_stored, when_used="json")
]
"""A path or URL in the settings. It is whole in memory, and redacted in JSON and TOML."""


class Settings(BaseModel):
    """Immutable and checked on construction. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


S = TypeVar("S", bound=Settings)


def checked(kind: type[S], **values: Any) -> S:
    """Settings from a caller's arguments, with the first complaint as one of Longtail's errors."""
    try:
        return kind(**values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    place, problem = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden" and len(error["loc"]) == 1:
        problem = f"there is no such setting; {suggest(place, kind.model_fields)}"
    raise InvalidValueError(f"{place}: {problem}" if place else problem)


def suggest(name: str, known: Iterable[str], shown: int = 20) -> str:
    """The end of a message about an unknown name: the closest known one, or else the list."""
    names = list(known)
    return joined(name, names) or closest(name, names) or f"choose from {listed(names, shown)}"


def joined(name: str, known: Sequence[str]) -> str | None:
    parts = [part.strip() for part in name.split(",")]
    several = len(parts) > 1 and all(part in known for part in parts)
    return f"give {listed(parts)} one by one, not joined by commas" if several else None


def closest(name: str, known: Iterable[str]) -> str | None:
    folded = {each.casefold(): each for each in known}
    close = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.7)
    return f"did you mean {folded[close[0]]!r}?" if close else None


def listed(names: Sequence[str], shown: int = 20) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(map(repr, names[:shown])) + more
