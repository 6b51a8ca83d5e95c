"""Default settings on public data sets, where they are at hand. The floors allow for one seed."""

from pathlib import Path

import pytest

from longtail.config.layers import build_config
from longtail.evaluation.runs import TrainedRun
from longtail.training.trainer import train

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
CENSUS = {"income": 0.949, "never_married": 0.994}

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the evaluation data is absent")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "model", "options", "floors"),
    [
        ("movietweetings", "deepfm", {"ignore": "timestamp"}, {"liked": 0.749}),
        slow("criteo", "deepfm", {"format": "criteo"}, {"label": 0.763}),
        slow("frappe", "deepfm", {}, {"label": 0.984}),
        slow("census", "deepfm", {}, CENSUS | {"income": 0.951}),
        slow("census", "mmoe", {}, CENSUS),
        slow("census", "ple", {}, CENSUS),
        slow("amazon_beauty", "deepfm", {}, {"label": 0.797}),
        slow("amazon_beauty", "din", {}, {"label": 0.80}),
    ],
)
def test_the_defaults_reach_a_known_auc(tmp_path, name, model, options, floors):
    files = {path.name.split(".")[0]: str(path) for path in (DATA / name).iterdir()}
    data = {"train": files["train"], "valid": files["valid"], "labels": list(floors), **options}
    train(build_config({"data": data, "model": {"name": model}}), tmp_path)
    metrics = TrainedRun(tmp_path).evaluate([files["test"]]).metrics
    for label, floor in floors.items():
        assert metrics[label].auc >= floor
