"""How a feature's tables are named, seeded and made."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from longtail.table.table import Table

_AMBIGUOUS = re.compile(r'\A"|\A\Z|\.(wide|shared|hashed|quotient|remainder|block[0-9]+)\Z')


def table_name(feature: str) -> str:
    """The feature's own name, in quotes if it could be taken for a part of another's tables."""
    return json.dumps(feature, ensure_ascii=False) if _AMBIGUOUS.search(feature) else feature


@dataclass(frozen=True, kw_only=True)
class TableFactory:
    """What the tables behind one lookup share. `options` are arguments of `Table`."""

    name: str
    dim: int
    run_seed: int
    trainable: bool
    options: Mapping[str, Any]

    def table(self, part: str = "", dim: int | None = None, **changes: Any) -> Table:
        """A new table named `NAME`, or `NAME.part`."""
        name = f"{self.name}.{part}" if part else self.name
        options = {**self.options, **changes}
        table = Table(dim or self.dim, name=name, seed=self._seed(name), **options)
        table.trainable = self.trainable
        return table

    def _seed(self, name: str) -> int:
        """Derived from the name, so that adding a feature leaves the others' initial rows alone."""
        digest = hashlib.sha256(f"{self.run_seed}:{name}".encode()).digest()
        return int.from_bytes(digest[:8], "little") >> 1
