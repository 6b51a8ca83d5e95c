"""Nothing is deleted that is somebody else's, or that may be the last whole copy."""

import itertools
import os
import shutil

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from plain.models import Net, optimizers_of, train
from plain.state import model_state

import longtail as lt
from longtail.checkpoint.directory import Directory, prune
from longtail.checkpoint.files import Folder, open_folder
from longtail.errors import LongtailWarning, StorageError


def versions(path):
    return Directory(path).versions()


def spoil(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("url", ["{}", "memory://{}"])
@pytest.mark.parametrize("name", ["v20241225/best.pt", "v20241225/old/best.pt", "v20241225"])
def test_a_users_folder_that_is_named_like_a_version_is_refused(tmp_path, url, name):
    lt.save(place := url.format(tmp_path), model := Net())
    folder = open_folder(place)
    folder.make(name.rpartition("/")[0])
    folder.write(name, [b"mine"])
    for call in (lambda: lt.save(place, model), lambda: prune(place, [1])):
        with pytest.raises(lt.LongtailError, match=r"v20241225 .* will not delete it"):
            call()
    assert folder.read(name).tobytes() == b"mine"


def test_a_version_with_a_users_file_in_it_stays_whole(tmp_path):
    lt.save(tmp_path, model := Net())
    (tmp_path / "v00000001/notes.txt").write_text("mine")
    with pytest.raises(lt.LongtailError, match=r"notes\.txt"):
        lt.save(tmp_path, model, keep=1)
    assert versions(tmp_path) == [1, 2]


@pytest.mark.parametrize("local", [True, False])
def test_no_passing_error_is_taken_for_a_missing_version(tmp_path, monkeypatch, local):
    def flaky(*args, **options):
        if "manifest.json" in str(args) and next(calls) == fail_at:
            raise TimeoutError("timed out")
        return call(*args, **options)

    owner, name = (os, "stat") if local else (MemoryFileSystem, "info")
    call, model = getattr(owner, name), Net()
    for fail_at in itertools.count():
        place, calls = f"{'' if local else 'memory://'}{tmp_path}/{fail_at}", itertools.count()
        for extra in (1, 2):
            lt.save(place, model, extra=extra)
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, flaky)
            try:
                version = lt.save(place, model, keep=2, extra=3)
            except StorageError:
                version = None
        assert version is None or lt.load(place, model).extra == version == 3
        assert lt.load(place, model, version=2).extra == 2
        if next(calls) <= fail_at:
            break
    assert fail_at > 2


def test_a_model_that_another_has_overtaken_is_refused_until_it_loads(tmp_path):
    first, second = Net(), Net()
    assert [lt.save(tmp_path, model) for model in (first, second)] == [1, 2]
    with pytest.raises(lt.LongtailError, match="another writer has added version 2"):
        lt.save(tmp_path, first)
    assert Directory(tmp_path).folders() == [1, 2]
    lt.load(tmp_path, first, version=1)
    assert lt.save(tmp_path, first) == 3


def test_only_a_model_that_knows_a_directory_may_prune_it(tmp_path):
    lt.save(tmp_path, Net(), keep=1)
    with pytest.raises(lt.LongtailError, match="neither saved to nor loaded from"):
        lt.save(tmp_path, fresh := Net(), keep=1)
    assert versions(tmp_path) == [1]
    lt.load(tmp_path, fresh)
    lt.save(tmp_path, lt.nn.EmbeddingBagCollection(lt.tables(fresh)), keep=1)
    assert versions(tmp_path) == [2]


@pytest.mark.filterwarnings("ignore:loading version 1")
@pytest.mark.parametrize("whose", ["a newer release", "another run"])
def test_a_version_that_is_not_ours_to_judge_stays_with_all_that_it_may_need(tmp_path, whose):
    model, other = Net(), Net()
    for _ in range(2):
        lt.save(tmp_path, model), lt.save(tmp_path / "other", other)
    manifest = tmp_path / "v00000002/manifest.json"
    if whose == "another run":
        shutil.copy(tmp_path / "other/v00000002/manifest.json", manifest)
    else:
        manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    lt.load(tmp_path, model)
    for _ in range(2):
        lt.save(tmp_path, model, keep=1)
    assert versions(tmp_path) == [1, 2, 4]


def test_nothing_is_deleted_in_favour_of_a_missing_or_damaged_version(tmp_path):
    model = Net()
    for _ in range(3):
        lt.save(tmp_path, model)
    for keep in ([4], []):
        with pytest.raises(lt.LongtailError, match="nothing was deleted"):
            prune(tmp_path, keep)
    spoil(tmp_path / "v00000002/dense.safetensors")
    with pytest.warns(LongtailWarning, match="version 2 is not whole"):
        prune(tmp_path, [2])
    assert versions(tmp_path) == [1, 2, 3]


def test_a_damaged_base_is_found_before_the_last_whole_version_goes(tmp_path):
    model = Net()
    optimizers = optimizers_of(model)
    for step in range(2):
        train(model, optimizers, [step])
        lt.save(tmp_path, model)
    spoil(tmp_path / "v00000002/table0-rows0.arrow")
    with pytest.warns(LongtailWarning, match="v00000002/table0-rows0.arrow is damaged"):
        version = lt.save(tmp_path, model, delta=True, keep=2)
    assert lt.load(tmp_path, loaded := Net()).version == version
    assert model_state(loaded) == model_state(model)


def test_pruning_reads_rows_back_only_when_a_base_takes_over(tmp_path, monkeypatch):
    model, read, names = Net(), Folder.read, []
    train(model, optimizers_of(model), [0])
    monkeypatch.setattr(Folder, "read", lambda self, name: names.append(name) or read(self, name))
    for delta, keep in [(False, 1), (False, 1), (False, 2), (True, 2), (True, 2), (True, 2)]:
        lt.save(tmp_path, model, delta=delta, keep=keep)
    rows = [name for name in names if "table0" in name]
    assert rows == ["v00000003/table0-rows0.arrow"]
