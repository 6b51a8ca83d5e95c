"""Config sections that hold one feature's changes to the settings of all."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BeforeValidator, PlainSerializer, SerializationInfo

from longtail.data.settings import Settings

_Section = TypeVar("_Section", bound=Settings)


def overridden(defaults: _Section, changes: _Section) -> _Section:
    """`defaults`, with each key that was written in `changes` replaced as a whole."""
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
