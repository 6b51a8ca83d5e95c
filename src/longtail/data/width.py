"""How many columns may become features unasked."""

import re
from collections import Counter
from collections.abc import Sequence

from longtail.data.settings import listed
from longtail.errors import InvalidValueError

MOST_FIELDS = 1024
MOST_COLUMNS = 2500


def check_width(source: object, columns: Sequence[str]) -> None:
    """Refuse to make a feature of each of too many columns, before any of them is read."""
    objects = Counter(name[: dot.start()] for name in columns for dot in re.finditer(r"\.", name))
    if crowded := [name for name, fields in objects.items() if fields > MOST_FIELDS]:
        name = max(crowded, key=len)
        keys = [each.removeprefix(f"{name}.") for each in columns if each.startswith(f"{name}.")]
        raise InvalidValueError(
            f"{source}: the object {name!r} has over {MOST_FIELDS:,} different keys, such as "
            f"{listed(keys[:3])}, and each would be a feature of its own; write it as a list, like "
            f'["key:0.5", ...], or pass --ignore {name!r}'
        )
    if len(columns) > MOST_COLUMNS:
        raise InvalidValueError(
            f"{source} has over {MOST_COLUMNS:,} columns, such as {listed(columns[-3:])}, and each "
            "would be a feature of its own; name those to use with --only, or join numbers, or "
            "keys that are ids, into one column of lists"
        )
