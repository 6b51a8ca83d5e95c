import types

import pytest
from plain.films import ROLES, SMALL, films, split, viewings

import longtail as lt


@pytest.fixture(scope="session")
def cinema(tmp_path_factory):
    """A trained `run` and its `bundle`. Films 60 to 65 are only in the side table."""
    found = types.SimpleNamespace(folder=tmp_path_factory.mktemp("cinema"), films=films(66))
    found.train, found.valid, found.test = split(viewings())
    for name in ("train", "valid", "test", "films"):
        getattr(found, name).to_csv(found.folder / f"{name}.csv", index=False)
    files = {"valid": found.folder / "valid.csv", "join": found.folder / "films.csv"}
    found.flags = ROLES | files | {"data": found.folder / "train.csv", "settings": SMALL}
    found.run, found.bundle = (
        lt.train(out=found.folder / "run", epochs=8, **found.flags),
        found.folder / "bundle",
    )
    found.run.export(found.bundle)
    return found
