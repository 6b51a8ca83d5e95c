"""The public data sets, which are not distributed with Longtail, and one run on any of them."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

from longtail.config.layers import build_config
from longtail.evaluation.runs import TrainedRun
from longtail.run.folder import RunFolder, RunResult
from longtail.training.trainer import train

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SETS: dict[str, dict[str, Any]] = {
    "criteo": {"labels": ["label"], "format": "criteo"},
    "frappe": {"labels": ["label"]},
    "census": {"labels": ["income", "never_married"]},
    "movietweetings": {"labels": ["liked"], "ignore": ["timestamp"]},
    "amazon_beauty": {"labels": ["label"]},
}


def at_hand(name: str) -> bool:
    """Whether a set is there. If not, say so."""
    if not (found := (DATA / name).is_dir()):
        print(f"Skipping {name}: its data is not in {DATA / name}")
    return found


def files(name: str) -> dict[str, str]:
    """The paths of a set's `train`, `valid` and `test`."""
    return {path.name.split(".")[0]: str(path) for path in (DATA / name).iterdir()}


def data_section(name: str) -> dict[str, Any]:
    paths = files(name)
    return {"data": {"train": paths["train"], "valid": paths["valid"], **SETS[name]}}


def trained(*layers: dict[str, Any]) -> tuple[TrainedRun, RunResult]:
    """Train quietly with these layers of settings, and load the best model."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        train(build_config(*layers), folder)
        return TrainedRun(folder), RunFolder(folder).read_result()
