"""Default settings on public data sets, where they are at hand."""

from pathlib import Path

import pytest

from longtail.training.overrides import build_config
from longtail.training.scoring import TrainedRun
from longtail.training.trainer import train

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the evaluation data is absent")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "options", "floors"),
    [
        ("criteo", {"format": "criteo"}, {"label": 0.755}),
        ("movietweetings", {"ignore": "timestamp"}, {"liked": 0.74}),
        slow("frappe", {}, {"label": 0.978}),
        slow("census", {}, {"income": 0.948, "never_married": 0.993}),
        slow("amazon_beauty", {}, {"label": 0.785}),
    ],
)
def test_the_defaults_reach_a_known_auc(tmp_path, name, options, floors):
    files = {path.name.split(".")[0]: str(path) for path in (DATA / name).iterdir()}
    data = {"train": files["train"], "valid": files["valid"], "labels": list(floors), **options}
    train(build_config({"data": data}), tmp_path)
    metrics = TrainedRun(tmp_path).evaluate([files["test"]]).metrics
    for label, floor in floors.items():
        assert metrics[label].auc >= floor
