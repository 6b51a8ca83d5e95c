"""Everything at once, from two ranks to a live server, through a kill and a resume on one rank."""

import itertools
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from plain.ranks import on_ranks
from plain.runs import write_logs
from serving.handmade import Client, serving, until

import longtail as lt
from longtail.errors import LongtailWarning, StateError
from longtail.evaluation.runs import TrainedRun
from longtail.graph import Compiled
from longtail.training.step.local import LocalBackend

pytestmark = pytest.mark.compiles

CAPACITY = 199
SETTINGS = {
    "model": {"name": "masknet", "structure": "serial", "dropout": 0, "blocks": 1, "width": 16},
    "tables": {
        "dim": 8,
        "dtype": "bfloat16",
        "admit": {"kind": "bloom", "min_count": 2, "capacity": 10_000},
        "evict": {"capacity": {"rows": CAPACITY}, "idle": {"steps": 20}},
    },
    "storage.tiers": [{"kind": "memory", "limit": 4096}, {"kind": "disk"}],
    "train": {"micro_batches": 2, "compile": True, "checkpoint_every": 4, "tensorboard": False},
    "publish.every": 0.001,
}


def train(rank, size, folder, killed_after=None):
    """Returns what this rank saw, or else the error that ended it."""
    seen, steps = {"compiled": set()}, itertools.count(1)
    step, forward = LocalBackend.step, Compiled.forward

    def watched_step(backend, batch, **options):
        if rank == 1 and next(steps) > killed_after:
            os.kill(os.getpid(), signal.SIGKILL)
        seen.setdefault("first step", options["number"])
        seen["stats"] = backend.model.tables_of("user_id")[0].stats()
        return step(backend, batch, **options)

    def watched_forward(compiled, inputs):
        outputs = forward(compiled, inputs)
        seen["compiled"].add(len(inputs.embeddings))
        return outputs

    places = {"valid": folder / "valid.csv", "out": folder / "run", "publish": folder / "bundle"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalBackend, "step", watched_step)
        patch.setattr(Compiled, "forward", watched_forward)
        try:
            options = {"epochs": 1, "batch_size": 256, "settings": SETTINGS}
            lt.train(folder / "train.csv", label="click", **places, **options)
        except StateError as error:
            seen["error"] = str(error)
    return seen


def versions(bundle):
    return [json.loads(file.read_text()) for file in sorted(bundle.glob("v*/manifest.json"))]


def test_everything_together(tmp_path):
    bundle = write_logs(tmp_path, train=32 * 256, valid=600) / "bundle"
    rows = pd.read_csv(tmp_path / "valid.csv").drop(columns="click").to_dict("records")

    with ThreadPoolExecutor(1) as pool:
        ranks = pool.submit(on_ranks, 2, train, tmp_path, 22)
        until(lambda: versions(bundle) or ranks.done(), 300)
        with serving(bundle) as server:
            client = Client(server.url)

            def served(version):
                until(lambda: client.send("/predict", {"rows": rows[:1]})[1]["version"] == version)
                return client.send("/predict", {"rows": rows})[1]["outputs"]["click"]

            leader, killed = ranks.result()
            assert killed is None
            assert "another rank has gone" in leader["error"]
            assert leader["compiled"] == {256 // 2 // 2}
            assert leader["stats"].evicted > 0
            assert leader["stats"].rows <= CAPACITY // 2
            assert leader["stats"].tiers[-1].rows > 0
            published = versions(bundle)
            assert sum(version["parent"] is not None for version in published) >= 2
            midway = served(published[-1]["version"])

            alone = on_ranks(1, train_elsewhere, tmp_path)[0]
            assert (alone["first step"], alone["compiled"]) == (21, {256 // 2})
            offline = TrainedRun(tmp_path / "run").predict([tmp_path / "valid.csv"])
            offline = [score for part in offline for score in part["click"].to_pylist()]
            assert served(versions(bundle)[-1]["version"]) == pytest.approx(offline, abs=1e-5)
            assert midway != pytest.approx(offline, abs=1e-3)


def train_elsewhere(rank, size, folder):
    with pytest.warns(LongtailWarning, match="ranks was 2, is now 1"):
        return train(rank, size, folder)
