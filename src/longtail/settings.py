"""The base of every group of settings, and the helpers that config sections share."""

import enum
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializationInfo,
    ValidationError,
)

from longtail import files
from longtail.errors import InvalidValueError
from longtail.urls import redacted
from longtail.wording import suggest

WITH_SECRETS = "with secrets"
"""The `context` of a dump that goes to another process, and is never stored or shown."""


def _stored(place: str, info: SerializationInfo) -> str:
    return place if info.context == WITH_SECRETS else redacted(place)


Location = Annotated[
    str,
    Field(min_length=1),
    AfterValidator(files.absolute),
    PlainSerializer(_stored, when_used="json"),
]
"""A path or URL in the settings. It is whole in memory, and redacted in JSON and TOML."""


class OnResume(enum.Enum):
    """A mark that says whether a key may change when a run resumes.

    Put one in the key's `Annotated`, or its section's. A key with none must not change.
    """

    FREE = "may change, since it decides at most the last bits of what is learned"
    FITTED = "is fitted to the data if it is left out; one that is given must be as it was"
    KEPT = "keeps its first value if it is left out; one that is given must be as it was"
    COMPLETED = "is completed from the data, and must then be as it was"


_T = TypeVar("_T")
Free = Annotated[_T, OnResume.FREE]
Fitted = Annotated[_T, OnResume.FITTED]
Kept = Annotated[_T, OnResume.KEPT]
Completed = Annotated[_T, OnResume.COMPLETED]


class Settings(BaseModel):
    """A group of settings, immutable and checked on construction. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Unpickles it. A field that is newer than the pickle takes its default."""
        values = dict(state["__dict__"])
        for name, field in type(self).model_fields.items():
            if name not in values:
                values[name] = field.get_default(call_default_factory=True)
        super().__setstate__(state | {"__dict__": values})


S = TypeVar("S", bound=Settings)


def checked(kind: type[S], **values: Any) -> S:
    """Builds settings from a caller's arguments. The first mistake raises `InvalidValueError`."""
    try:
        return kind(**values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    place, problem = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden" and len(error["loc"]) == 1:
        problem = f"there is no such setting; {suggest(place, kind.model_fields)}"
    raise InvalidValueError(f"{place}: {problem}" if place else problem)


def absolute(place: str) -> str:
    """Makes a folder's path absolute, with no trailing slash, so that it has one spelling."""
    return files.absolute(place).rstrip("/") or "/"


Place = Annotated[Location, AfterValidator(absolute)]


_Section = TypeVar("_Section", bound=Settings)


def overridden(defaults: _Section, changes: _Section) -> _Section:
    """Copies `defaults`, with each key that was written in `changes` replaced as a whole."""
    written = {key: getattr(changes, key) for key in changes.model_fields_set}
    return defaults.model_copy(update=written)


def default_tag(**tag: str) -> BeforeValidator:
    """Lets a section leave out the key that says which kind it is."""
    return BeforeValidator(lambda given: tag | given if isinstance(given, dict) else given)


def _only_what_was_set(sections: Mapping[str, Settings], info: SerializationInfo) -> dict[str, Any]:
    return {
        name: section.model_dump(
            mode="json", include=section.model_fields_set, exclude_none=True, context=info.context
        )
        for name, section in sections.items()
    }


ONLY_WHAT_WAS_SET = PlainSerializer(_only_what_was_set)
"""For a dict of such sections: written out in full, they would no longer follow the defaults."""
