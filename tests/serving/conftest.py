import pytest
from serving.handmade import Client, Handmade, serving


@pytest.fixture
def bundle(tmp_path):
    made = Handmade(tmp_path / "bundle")
    made.publish()
    return made


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """For tests that leave its bundle as it is."""
    made = Handmade(tmp_path_factory.mktemp("served") / "bundle")
    made.publish()
    with serving(made.path, max_rows=100, max_body_bytes=100_000) as running:
        yield running


@pytest.fixture
def client(server):
    return Client(server.url)
