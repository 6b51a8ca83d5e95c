"""`lt.train`: the `train` command as a function."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from longtail.config.layers import flags_layer, read_layer, settings_layer
from longtail.data.context.spec import SideTable
from longtail.errors import InvalidTypeError
from longtail.evaluation.importance import explained
from longtail.evaluation.runs import TrainedRun
from longtail.evaluation.segments import evaluate_by
from longtail.files import PathLike
from longtail.run.fingerprints import Frames
from longtail.serving.retrieval.retriever import Recommendations
from longtail.settings import checked
from longtail.table import checks
from longtail.training import trainer, warm_start
from longtail.urls import redacted

Names = str | Sequence[str]


@dataclass(frozen=True)
class Run:
    """A trained run.

    Attributes:
        path: its folder, which every command takes as RUN.
        step: the step of its best model.
        metrics: that model's on the validation rows, by label: `metrics["click"]["auc"]`.
    """

    path: str
    step: int
    metrics: dict[str, dict[str, float | None]] = field(hash=False)

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"Run(path={redacted(self.path)!r}, step={self.step}, metrics={self.metrics})"

    def evaluate(
        self, data: Any, *, by: str | None = None, group_by: str | None = None
    ) -> dict[str, Any]:
        """Measures the model as `longtail evaluate --json` does. `data` is as for `train`."""
        _check_names("group_by", [] if group_by is None else [group_by])
        _check_names("by", [] if by is None else [by])
        result, parts = evaluate_by(self._trained, _listed(data), by, group_by=group_by)
        return result.summary() | ({"by": by, "segments": parts} if by else {})

    def explain(self, data: Any, *, row: int | None = None) -> dict[str, Any]:
        """Tells which columns matter, or what moved a row's score, as `explain --json` does."""
        number = None if row is None else checks.integer("row", row, 1)
        return explained(self._trained, _listed(data), number)

    def predict(self, data: Any, *, keep: Names = ()) -> pa.Table:
        """Scores `data` in input order, giving the `keep` columns and a column for each label."""
        _check_names("keep", _listed(keep))
        batches = self._trained.predict(_listed(data), keep=_listed(keep))
        tables = [pa.Table.from_batches([batch]) for batch in batches]
        return pa.concat_tables(tables, promote_options="permissive")

    def recommend(self, user: Any = None, **options: Any) -> Recommendations:
        """Finds a next-item model's best items for a user, as `lt.Predictor.recommend` does."""
        return self._trained.retriever.recommend(user, **options)

    def similar(self, item: Any, *, k: int = 10) -> Recommendations:
        """Finds the items that are most like this one, as `lt.Predictor.similar` does."""
        return self._trained.retriever.similar(item, k=k)

    def export(
        self,
        out: PathLike,
        *,
        quantize: str | None = None,
        dense: str = "float32",
        join: Any = None,
    ) -> int:
        """Adds a version to the bundle `out`, as `longtail export` does, and returns its number.

        `join` is as for `train`, and has newer editions of the run's side tables.
        """
        from longtail.exporting.zoo import exporter_for  # Loads onnx.

        tables, frames = _side_tables(join)
        run = TrainedRun(self.path) if tables else self._trained
        for table in tables or ():
            run.refresh(checked(SideTable, **table), None if "path" in table else frames.pop(0))
        exporter = exporter_for(run.config, run.model, out, quantize, None, run.store.tables, dense)
        return exporter.write(run.origin).version

    @cached_property
    def _trained(self) -> TrainedRun:
        return TrainedRun(self.path)


def train(
    data: Any = None,
    *,
    out: PathLike,
    label: Names | None = None,
    model: str | type | None = None,
    valid: Any = None,
    ignore: Names | None = None,
    join: Any = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    **flags: Any,
) -> Run:
    """Train a model, and keep the best one in the folder `out`. Call it again to resume.

    Args:
        data, valid: a path, folder, glob or URL; an Arrow table; a pandas or Polars frame; or a
            list of paths or of frames.
        join: side tables, each a path, `"KEY=PATH"` or a frame; or a dict of them by key.
        model: a name, or the class of a network of your own, defined at the top of its module.
        config: a TOML file of settings.
        settings: changes to it, as `--set` makes them: `{"tables.dim": 32}`, or nested.
        flags: any other flag of `longtail train`, such as `epochs=1` or `warm_start="yesterday"`.

    Raises:
        KeyboardInterrupt: Ctrl-C or SIGTERM came, and the run was saved.
    """
    (paths, frames), (valid_paths, valid_frames) = _sorted("data", data), _sorted("valid", valid)
    given: dict[str, Any] = {
        "data": paths,
        "valid": valid_paths,
        "label": label,
        "ignore": ignore,
        "model": model,
    }
    given["join"], side_frames = _side_tables(join)
    file = read_layer(config) if config else {}
    resolved = warm_start.configure(
        out, file, flags_layer(given | flags), settings_layer(settings or {})
    )
    result = trainer.train(resolved, out, Frames(frames, valid_frames, side_frames))
    return Run(os.fspath(out), result.step, result.valid.summary()["metrics"])


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _side_tables(given: Any) -> tuple[list[dict[str, Any]] | None, list[Any]]:
    """Splits side tables into the sections of `data.join`, and the frames that those lack."""
    if given is None:
        return None, []
    pairs = given.items() if isinstance(given, Mapping) else [(None, one) for one in _listed(given)]
    tables, frames = [], []
    for key, data in pairs:
        is_path = isinstance(data, str | os.PathLike)
        tables.append((SideTable.parsed(data) if is_path else {}) | ({"key": key} if key else {}))
        if hasattr(data, "iloc") and (
            named := {*data.index.names} - {None, *getattr(data, "columns", ())}
        ):
            data = data.reset_index([name for name in data.index.names if name in named])
        frames += [] if is_path else [data]
    return tables, frames


def _check_names(argument: str, names: list[Any]) -> None:
    for name in names:
        if not isinstance(name, str):
            raise InvalidTypeError(f"{argument} takes the names of columns, not {name!r}")


def _sorted(name: str, given: Any) -> tuple[list[str] | None, list[Any]]:
    """Splits data into paths, which go into the config, and frames, which cannot."""
    if given is None:
        return None, []
    parts = _listed(given)
    paths = [os.fspath(part) for part in parts if isinstance(part, str | os.PathLike)]
    if paths and len(paths) < len(parts):
        raise InvalidTypeError(f"{name} mixes paths and frames; give one or the other")
    return paths, [] if paths else parts
