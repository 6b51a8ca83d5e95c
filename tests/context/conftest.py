import types

import pytest
from plain.context import ROLES, SMALL, shop

import longtail as lt


def write_shop(folder):
    log, users, items = shop()
    files = types.SimpleNamespace(folder=folder, users=users, items=items)
    files.train, files.valid = log[log["at"] < 300], log[log["at"].between(300, 349)]
    files.test, files.known = log[log["at"] >= 350], log[log["at"] < 350]
    for name in ("train", "valid", "users", "items"):
        getattr(files, name).to_csv(folder / f"{name}.csv", index=False)
    files.flags = ROLES | {
        "data": folder / "train.csv",
        "valid": folder / "valid.csv",
        "join": [folder / "users.csv", folder / "items.csv"],
        "epochs": 1,
        "batch_size": 128,
        "settings": SMALL,
    }
    files.run = lambda out="run", **more: lt.train(out=folder / out, **files.flags | more)
    return files


@pytest.fixture
def files(tmp_path):
    """A shop's frames and files. `run` trains on them, with joins and histories."""
    return write_shop(tmp_path)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The same, with a `model` that attends to histories, and its `bundle`. Leave them as is."""
    files = write_shop(tmp_path_factory.mktemp("shop"))
    files.model, files.bundle = files.run(model="din"), files.folder / "bundle"
    files.model.export(files.bundle)
    return files
