import pyarrow.csv
import pytest

from longtail.data.simulate import ClickSimulator


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    """A folder with `train.csv` and `valid.csv`. Batches of 256 leave a short one of each."""
    folder, simulator = tmp_path_factory.mktemp("clicks"), ClickSimulator()
    for name, rows in [("train", 4099), ("valid", 2049)]:
        pyarrow.csv.write_csv(simulator.draw(rows)[0], folder / f"{name}.csv")
    return folder
