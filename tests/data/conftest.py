import pytest


@pytest.fixture
def write(tmp_path):
    """Put text or bytes in a file, and give its path."""

    def write(content, name="log.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
