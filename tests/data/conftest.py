import numpy as np
import pytest

from longtail.data.source import Source


@pytest.fixture
def write(tmp_path):
    """Put text or bytes in a file, and give its path."""

    def write(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def read():
    """The raw rows of some inputs, as dicts."""

    def read(*data, reading="auto", columns=None):
        source = Source(data, reading)
        columns = columns or [name for name in source.columns if name]
        return [row for chunk in source.chunks(columns) for row in chunk.cells.to_pylist()]

    return read


@pytest.fixture
def small_blocks(monkeypatch):
    """Cut text files every few rows."""
    monkeypatch.setattr("longtail.data.formats.lines.BLOCK_BYTES", 97)


@pytest.fixture(scope="session")
def assert_same():
    """Two batches hold the same rows."""

    def assert_same(left, right):
        np.testing.assert_equal(
            *({**vars(each), "distinct": None, "texts": None} for each in (left, right))
        )
        assert left.texts == right.texts

    return assert_same
