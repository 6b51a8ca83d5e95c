"""A table's fixed settings, checked together."""

from dataclasses import dataclass

from longtail import _core
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.table import checks
from longtail.table.admission import Bloom, BloomShape, Counter, bloom_shape
from longtail.table.eviction import Capacity, Policy, core_policy
from longtail.table.init import Init
from longtail.table.shard import WHOLE, Shard
from longtail.table.storage import Tier, core_tiers

# The largest value that each dtype holds.
LARGEST = {"float32": (2 - 2**-23) * 2**127, "bfloat16": (2 - 2**-7) * 2**127, "float16": 65504.0}
_PENDING_PER_ROW = 4


@dataclass(frozen=True)
class Options:
    dim: int
    init: Init
    dtype: str
    admit: Counter | Bloom | None
    evict: tuple[Policy, ...]
    storage: tuple[Tier, ...]
    keep_strings: bool

    def __post_init__(self) -> None:
        checks.integer("a table's dim", self.dim, 1, _core.MAX_DIM)
        object.__setattr__(self, "dim", int(self.dim))
        if not isinstance(self.init, Init):
            raise InvalidTypeError(f"init must be Normal, Uniform or Constant, not {self.init!r}")
        if self.dtype not in LARGEST:
            raise InvalidValueError(
                f"dtype must be one of {', '.join(LARGEST)}, not {self.dtype!r}"
            )
        if not isinstance(self.admit, Counter | Bloom | None):
            raise InvalidTypeError(
                f"admit must be a filter such as lt.admit.Counter(3), not {self.admit!r}"
            )
        normal, offset, scale = self.init._terms()
        if max(abs(offset), abs(offset + scale * (6 if normal else 1))) > LARGEST[self.dtype]:
            raise InvalidValueError(f"init {self.init} gives values that {self.dtype} cannot hold")

    @property
    def bloom_shape(self) -> BloomShape | None:
        return bloom_shape(self.admit) if isinstance(self.admit, Bloom) else None

    @property
    def max_pending(self) -> int | None:
        if isinstance(self.admit, Counter) and self.admit.max_pending:
            return self.admit.max_pending
        capacities = [policy.rows for policy in self.evict if isinstance(policy, Capacity)]
        return _PENDING_PER_ROW * min(capacities) if capacities else None

    def new_core(self, seed: int, bloom: BloomShape | None) -> _core.Table:
        core = _core.Table(self.dim, _core.Dtype[self.dtype], core_tiers(self.storage))
        self.configure(core, WHOLE)
        core.set_counters(seed=seed)
        if bloom:
            core.set_bloom(**bloom._asdict())
        return core

    def configure(self, core: _core.Table, shard: Shard) -> None:
        """A shard has its share of each limit on the number of ids."""
        min_count = self.admit.min_count if self.admit else 0
        policies = [core_policy(policy, shard) for policy in self.evict]
        max_pending = self.max_pending and shard.share(self.max_pending)
        core.configure(self.init._terms(), min_count, max_pending, policies)
