"""The base of every group of settings that is stored with a model."""

import difflib
from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Immutable and checked on construction. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def suggest(name: str, known: Iterable[str], shown: int = 20) -> str:
    """The end of a message about an unknown name: the closest known one, or else the list."""
    names = list(known)
    folded = {each.casefold(): each for each in names}
    if close := difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.7):
        return f"did you mean {folded[close[0]]!r}?"
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return f"choose from {', '.join(map(repr, names[:shown]))}{more}"
