import pytest
from plain.object_store import object_store

from longtail import outages


@pytest.fixture(scope="module")
def store():
    with object_store() as store:
        yield store


@pytest.fixture
def bucket(store):
    return store.bucket()


@pytest.fixture(autouse=True)
def _no_warning_on_a_slow_machine(monkeypatch):
    monkeypatch.setattr(outages, "_QUIET_SECONDS", 600)
