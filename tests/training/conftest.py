import json

import pyarrow as pa
import pytest
from plain.runs import signal_in_step, write_logs
from plain.shop import Shop

from longtail.config.layers import build_config, parse_assignment
from longtail.evaluation.runs import TrainedRun
from longtail.files import opened
from longtail.run.folder import RunFolder
from longtail.signals import Interrupted
from longtail.training.trainer import train


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    """A folder with `train.csv` and `valid.csv`."""
    return write_logs(tmp_path_factory.mktemp("logs"), train=8000, valid=3000)


@pytest.fixture(scope="session")
def configure(logs):
    """A quick run on `logs`, changed by `key=value` assignments."""
    data = {"train": str(logs / "train.csv"), "valid": str(logs / "valid.csv"), "labels": "click"}
    base = {"data": data, "train": {"epochs": 1, "batch_size": 256, "tensorboard": False}}
    return lambda *assignments: build_config(base, *map(parse_assignment, assignments))


@pytest.fixture
def interrupt():
    """Trains until SIGTERM comes, after `steps` more steps."""

    def run(config, out, steps):
        with signal_in_step(steps), pytest.raises(Interrupted):
            train(config, out)

    return run


@pytest.fixture(scope="session")
def outcome(logs):
    """All of a finished run that must not depend on how it got there."""

    def read(run):
        result = RunFolder(run).read_result().model_dump(exclude={"version", "seconds"})
        scores = pa.Table.from_batches(TrainedRun(run).predict([logs / "valid.csv"]))
        with opened(f"{run}/metrics.jsonl") as file:
            lines = [json.loads(line) | {"time": 0, "samples_per_second": 0} for line in file]
        return result, scores["click"].to_numpy().tobytes(), lines

    return read


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)
