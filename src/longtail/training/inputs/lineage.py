"""Which rows a warm start's source has learned, itself or through its own warm starts."""

import contextlib
import json
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from longtail.config.run import ResolvedConfig, RunConfig
from longtail.data.census import Hashes, Sketch, among
from longtail.data.epochs import Epochs
from longtail.data.features import FeatureSpec, Targets
from longtail.data.holdout import Learned
from longtail.data.inference.sample import Sample, part_to_parse
from longtail.data.source import Source
from longtail.errors import LongtailError
from longtail.run.folder import RunFolder

_FEW = 0.1  # Of the rows. So many may meet their own labels in a warm start's statistics.
_FEWEST_TO_TELL = 64  # Rows that a sketch would have sampled. With fewer, one twin counts.
_MOST_EARLIER = 8


class Lineage(NamedTuple):
    """The source's rows, if they are known, and those of `earlier` runs that its sketch lacks."""

    learned: Learned | None = None
    earlier: Sequence[Learned] = ()

    @classmethod
    def of(cls, config: RunConfig, source: ResolvedConfig | None) -> Self:
        if not (config.warm_start and source):
            return cls()
        sketches = (folder := RunFolder(config.warm_start)).read_sketches()
        names = [name for name in sorted(sketches) if name not in ("own", "source")]
        earlier = [
            Learned(sketches[name], FeatureSpec(**spec), Targets(**targets))
            for name in names
            for _, spec, targets in [json.loads(name)]
        ]
        return cls(learned_by(folder, source, sketches.get("own")), earlier)

    @property
    def columns(self) -> list[str]:
        return [name for one in (self.learned, *self.earlier) if one for name in one.columns]

    def may_meet(self, source: Source, rows: float) -> bool:
        """Whether about `rows` rows may share many with any of the runs, or it with them."""
        if not (self.learned and _can_read(self.learned, source)):
            return True
        readable = (one for one in (self.learned, *self.earlier) if _can_read(one, source))
        return any(_shares_many(one.sketch, sampled(one, source), rows) for one in readable)

    def sketches(self, own: Sketch, spec: FeatureSpec, targets: Targets) -> dict[str, Sketch]:
        """Gives what a run with these rows keeps. An earlier run's name tells how it read them."""
        learned, earlier, whole = self.learned, [*self.earlier], own
        if learned and learned.reads_as(spec, targets):
            whole = own.joined(learned.sketch, overlapping=learned.sketch.overlap(own.hashes) > 0)
        if learned and whole is own:
            earlier.append(learned)
        largest = sorted(earlier, key=lambda one: -one.sketch.rows)[:_MOST_EARLIER]
        return {"own": whole} | {
            f"[{number}, {one.spec.model_dump_json()}, {one.targets.model_dump_json()}]": one.sketch
            for number, one in enumerate(largest)
        }


def sampled(learned: Learned, source: Source) -> Hashes:
    """Hashes a sample of a source's rows, as an earlier run would have."""
    sample = Sample(source, learned.columns, part_to_parse(source))
    return np.concatenate([*map(learned.hashes, sample.chunks)])


def _can_read(learned: Learned, source: Source) -> bool:
    return all(map(source.find, learned.columns))


def _shares_many(sketch: Sketch, hashes: Hashes, rows: float) -> bool:
    if sketch.rows > len(sketch.hashes) * len(hashes) / _FEWEST_TO_TELL:
        return bool(among(hashes, sketch.hashes).any())
    return sketch.overlap(hashes) * max(rows / max(sketch.rows, 1), 1) > _FEW


def learned_by(folder: RunFolder, source: ResolvedConfig, sketch: Sketch | None) -> Learned | None:
    """Finds the rows that the source has learned, from its sketch or else its remaining files."""
    targets = source.data.targets.model_copy(update={"weight": None, "group": None, "limits": {}})
    if sketch is None and (start := folder.read_start()) and start.files:
        with contextlib.suppress(LongtailError, OSError):
            data = source.data.open(source.data.train)
            data = data.without([n for n, name in enumerate(data.names) if name not in start.files])
            sketch = Epochs(data, source.completion.spec, targets).survey().census.sketch
    return Learned(sketch, source.completion.spec, targets) if sketch else None
