"""A version that is not whole is refused by name, and never half applied."""

import re
import shutil

import pytest
from plain.models import Net, optimizers_of, train
from plain.state import model_state

import longtail as lt
from longtail.errors import LongtailWarning


@pytest.fixture
def states(tmp_path):
    """The states of two versions in tmp_path."""
    model, saved = Net(), {}
    optimizers = optimizers_of(model)
    for step in range(2):
        train(model, optimizers, [step])
        saved[lt.save(tmp_path, model, optimizers)] = model_state(model)
    return saved


def assert_refused(path, states, words):
    model = Net()
    before = model_state(model)
    with pytest.raises(lt.LongtailError, match=words):
        lt.load(path, model, version=2)
    assert model_state(model) == before
    with pytest.warns(LongtailWarning, match=f"(?s)loading version 1.*{words}"):
        assert lt.load(path, model).version == 1
    assert model_state(model) == states[1]


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: None,
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b" ",
        lambda data: flip(data, 0),
        lambda data: flip(data, len(data) // 2),
    ],
)
def test_damage_to_any_file_is_found(tmp_path, states, damage):
    files = list((tmp_path / "v00000002").iterdir())
    assert len(files) == 5
    for file in files:
        whole = file.read_bytes()
        file.unlink()
        if damage(whole) is not None:
            file.write_bytes(damage(whole))
        assert_refused(tmp_path, states, re.escape(str(file)))
        file.write_bytes(whole)


def test_a_newer_format_is_refused(tmp_path, states):
    manifest = tmp_path / "v00000002/manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 99'))
    assert_refused(tmp_path, states, "format 99.*upgrade")


def test_a_version_of_another_run_is_refused(tmp_path, states):
    for _ in range(2):
        lt.save(tmp_path / "other", Net())
    shutil.rmtree(tmp_path / "v00000002")
    shutil.copytree(tmp_path / "other/v00000002", tmp_path / "v00000002")
    assert_refused(tmp_path, states, "from another run")


def test_a_repeated_version_is_refused(tmp_path, states):
    shutil.rmtree(tmp_path / "v00000002")
    shutil.copytree(tmp_path / "v00000001", tmp_path / "v00000002")
    assert_refused(tmp_path, states, "is version 1's")


def test_with_no_whole_version_every_reason_is_given(tmp_path, states):
    for file in tmp_path.glob("*/dense.safetensors"):
        file.unlink()
    with pytest.raises(lt.LongtailError, match=r"(?s)version 2: .*missing.*version 1: .*missing"):
        lt.load(tmp_path, Net())
