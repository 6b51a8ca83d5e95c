import pyarrow.csv
import pytest

from longtail.data.simulate import ClickSimulator
from longtail.training.overrides import build_config, parse_assignment


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    """A folder with `train.csv` and `valid.csv`."""
    folder, simulator = tmp_path_factory.mktemp("logs"), ClickSimulator()
    for name, rows in [("train", 8000), ("valid", 3000)]:
        pyarrow.csv.write_csv(simulator.draw(rows)[0], folder / f"{name}.csv")
    return folder


@pytest.fixture(scope="session")
def configure(logs):
    """A quick run on `logs`, changed by `key=value` assignments."""
    data = {"train": str(logs / "train.csv"), "valid": str(logs / "valid.csv"), "labels": "click"}
    base = {"data": data, "train": {"epochs": 1, "batch_size": 256}}
    return lambda *assignments: build_config(base, *map(parse_assignment, assignments))
