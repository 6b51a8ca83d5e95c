"""A live bundle follows a model through training, with every kind of table."""

import numpy as np
import pytest
import torch
from plain.zoo import FEATURES
from serving import logs
from serving.handmade import Handmade

import longtail as lt
from longtail.bundle.directory import Bundle
from longtail.errors import LongtailWarning, StorageError
from longtail.serving.predictor import Predictor
from longtail.training.inputs.dataset import Dataset
from longtail.training.publishing.publisher import Publisher
from longtail.training.step.local import LocalBackend

TABLES = {
    "user_id": {
        "compact": {"kind": "dynamic_dim", "threshold": [2, 4], "widths": [1, 1, 2]},
        "evict": {"capacity": {"rows": 40}},
    },
    "item_id": {
        "compact": {"kind": "adaptive", "buckets": 7},
        "admit": {"min_count": 6},
        "evict": {"capacity": {"rows": 30}},
    },
    "category": {"compact": {"kind": "multi_hash", "buckets": [3, 4], "combine": "mul"}},
    "tags": {"compact": {"kind": "hashed", "buckets": 11}, "dtype": "bfloat16"},
    "time": {"compact": {"kind": "multi_hash", "buckets": 5, "combine": "concat"}},
    "item_by_category": {"evict": {"idle": {"steps": 2}}},
}
ROWS = logs.draw(200, seed=99, ids=70)


class Training:
    def __init__(self, folder, model, tables, quantize=None, **publish):
        layers = {"tables": {"features": tables}}, {"features": FEATURES, "publish": publish}
        self.config = Dataset(logs.configure(logs.write(folder), model, *layers)).config
        self.backend, self.steps = LocalBackend(self.config), 0
        self.model, self.path = self.backend.model, folder / "bundle"
        self.publisher = Publisher(self.path, self.config, self.model, quantize)

    def step(self):
        self.steps += 1
        rows = logs.draw(32, seed=self.steps, ids=60).to_batches()[0]
        self.backend.step(self.config.spec.encode(rows, self.config.data.targets))

    def check(self, predictor, tolerance=1e-5):
        with torch.no_grad():
            expected = self.model.eval()(self.config.spec.encode(ROWS.to_pydict())).sigmoid()
        self.model.train()
        found = predictor.predict(ROWS)["click"]
        np.testing.assert_allclose(found, expected[:, 0], atol=tolerance, rtol=0)

    def newest(self):
        bundle = Bundle(self.path)
        return bundle.manifest(bundle.versions()[-1])


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """The tests take it further in turn, and each leaves it published."""
    torch.manual_seed(0)
    made = Training(tmp_path_factory.mktemp("publish"), {"name": "deepfm", "hidden": [8]}, TABLES)
    made.step()
    assert not made.path.exists()
    assert made.publisher.publish() == 1
    return made


def test_each_delta_brings_the_bundle_level_with_the_model(training):
    live = Predictor(training.path)
    for steps in (1, 1, 2, 0, 3, 1, 5, 1, 1):
        for _ in range(steps):
            training.step()
        assert training.publisher.publish() == live.version + 1
        assert training.newest().parent
        assert bool(training.newest().rows) == bool(steps)
        assert live.refresh()
        training.check(live)
    training.check(Predictor(training.path))
    tables = lt.tables(training.model)
    assert all(
        tables[name].stats().evicted for name in ("user_id.block0", "item_id", "item_by_category")
    )
    (base,) = live._follower.current.view.layers(None)
    held = {
        shape.name: base.size(i) for i, shape in enumerate(live._follower.current.layout.tables)
    }
    assert held.pop("user_id.block1") < len(
        tables["user_id.block1"]
    )  # Some have lost their counts.
    assert held.pop("user_id.block2") <= len(tables["user_id.block2"])
    assert held == {name: len(tables[name]) for name in held}


def test_publishing_changes_nothing_in_training(training, tmp_path):
    training.step()
    lt.save(tmp_path, training.model)
    training.model.net.deep[1].eval()
    modes, random = [module.training for module in training.model.modules()], torch.get_rng_state()
    before = {name: tensor.clone() for name, tensor in training.model.state_dict().items()}
    training.publisher.publish()
    assert modes == [module.training for module in training.model.modules()]
    assert torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(dict(training.model.state_dict()), before, atol=0, rtol=0)
    training.model.train()


def test_going_back_to_a_checkpoint_is_published_in_full(training, tmp_path):
    lt.save(tmp_path, training.model, training.backend.optimizers)
    training.step()
    training.publisher.publish()
    live = Predictor(training.path)
    lt.load(tmp_path, training.model, training.backend.optimizers)
    for full in (True, False):
        training.step()
        training.publisher.publish()
        assert bool(training.newest().layout) == full
        live.refresh()
        training.check(live)


def test_what_a_failed_publish_held_goes_out_with_the_next(training, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    live = Predictor(training.path)
    training.step()
    with monkeypatch.context() as patch:
        patch.setattr(Bundle, "finish", full_disk)
        with pytest.raises(StorageError):
            training.publisher.publish()
    training.step()
    assert training.publisher.publish() == live.version + 1
    live.refresh()
    training.check(live)


def test_weights_that_are_not_finite_never_reach_the_bundle(training):
    bias, newest = training.model.net.deep[-1].bias.data, training.newest()
    kept = bias.clone()
    bias.fill_(float("nan"))
    with pytest.raises(lt.LongtailError, match="not finite"):
        training.publisher.publish()
    bias.copy_(kept)
    assert training.newest() == newest


def test_deltas_are_quantized_too_and_stop_when_another_run_takes_over(tmp_path):
    publish = {"bundle": str(tmp_path / "bundle"), "dense": "bfloat16"}
    training = Training(tmp_path, {"name": "wdl", "hidden": [8]}, {}, "float16", **publish)
    with training.publisher as publisher:
        training.step()
        publisher.publish()
        live = Predictor(training.path)
        training.step()
        publisher.publish()
        assert training.newest().parent
        live.refresh()
        assert {shape.encoding for shape in live._follower.current.layout.tables} == {"float16"}
        assert live._follower.current.layout.dense == "bfloat16"
        training.check(live, tolerance=2e-3)
        Handmade(training.path).publish()
        with pytest.warns(LongtailWarning, match="another run has published version 3"):
            assert publisher.publish() is None
        assert publisher.publish() is None
    assert training.newest().version == 3
