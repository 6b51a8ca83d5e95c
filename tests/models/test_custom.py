"""`--model my_package:MyModel`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pyarrow.csv
import pytest
import torch
from plain.zoo import random_inputs, recommender

from longtail.config.layers import build_config
from longtail.data.simulate import ClickSimulator
from longtail.errors import LongtailError
from longtail.models import Network, mlp

MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text()


def test_the_manuals_model_trains_from_the_working_directory(tmp_path):
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package/models.py").write_text(
        re.findall(r"```python\n(.*?)```", MANUAL, re.S)[0]
    )
    pyarrow.csv.write_csv(ClickSimulator().draw(6000)[0], tmp_path / "log.csv")
    command = [Path(sys.executable).with_name("longtail"), "train", "log.csv", "--label", "click"]
    command += ["--out", "run", "--model", "my_package.models:Gated", "--set", "model.width=24"]
    done = subprocess.run([*command, "--epochs", "2"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (
        'name = "my_package.models:Gated"\nwidth = 24' in (tmp_path / "run/config.toml").read_text()
    )
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["valid"]["metrics"]["click"]["auc"] > 0.55


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\n"
        "def helper(schema): raise AssertionError\n"
        "class Empty(nn.Module):\n"
        "    def __init__(self, schema): super().__init__()\n"
        "class Flat(nn.Linear):\n"
        "    def __init__(self, schema, width=1): super().__init__(len(schema.flat), width)\n"
        "    def forward(self, inputs): return super().forward(inputs.flat()).squeeze(1)\n"
    )
    (tmp_path / "broken.py").write_text("import a_package_that_is_absent")
    monkeypatch.chdir(tmp_path)
    path = list(sys.path)
    yield
    sys.modules.pop("mine", None)
    assert sys.path == path


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "mime:Flat"}, "'mime' cannot be imported.*working directory"),
        ({"name": "broken:Net"}, "No module named 'a_package_that_is_absent'"),
        ({"name": "mine:Flatt"}, "did you mean 'Flat'"),
        ({"name": "mine.Flat"}, "as module:Class"),
        ({"name": "./mine.py:Flat"}, "no folder and no .py"),
        ({"name": "mine.py:Flat"}, "no folder and no .py"),
        ({"name": "mine:helper"}, "subclass of torch.nn.Module"),
        ({"name": "mine:Empty"}, "no parameters"),
        ({"name": "mine:Flat", "widht": 2}, "did you mean 'width'"),
        ({"name": "mine:Flat"}, r"returned \(5,\).*shape \(5, 2\)"),
    ],
)
def test_a_mistake_is_explained(mine, settings, message):
    def first_step():
        net = recommender(settings).net
        net(random_inputs(net.schema))

    with pytest.raises(LongtailError, match=message):
        first_step()


def test_a_plain_module_is_given_the_usual_loss(mine):
    net = recommender({"name": "mine:Flat", "width": 2}).net
    outputs, labels = net(random_inputs(net.schema)), torch.eye(5, 2)
    expected = torch.nn.functional.binary_cross_entropy_with_logits(outputs, labels)
    torch.testing.assert_close(net.loss(outputs, labels), expected)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": "DeepFM"}, "did you mean 'deepfm'"),
        ({"name": "dcn_v2"}, "did you mean 'dcnv2'"),
        ({"name": "mmoe", "exprets": 2}, "'model.exprets'; did you mean 'experts'"),
        ({"name": "din", "histories": 3}, "model.histories cannot be 3"),
        ({"name": "dcn", "hidden": []}, r"model.hidden cannot be \[\]"),
    ],
)
def test_a_mistyped_model_or_key_gets_a_suggestion(model, message):
    with pytest.raises(LongtailError, match=message):
        build_config({"data": {"train": "log.csv", "labels": "click"}, "model": model})


def test_a_subclass_may_give_its_layers_any_name():
    net = Network(recommender({"name": "lr"}).net.schema)
    assert {name for name in vars(Network) if not name.startswith("_")} == {"loss"}
    net.logits = net.towers = net.activate = layer = torch.nn.Linear(1, 1)
    assert net.logits is net.towers is net.activate is layer


@pytest.mark.parametrize("dropout", [-0.5, 1])
def test_a_dropout_that_is_no_share_is_refused(dropout):
    with pytest.raises(LongtailError, match="dropout must be"):
        mlp(2, [3], dropout=dropout)
