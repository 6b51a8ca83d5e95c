"""A bundle's chain of versions, as a predictor follows it."""

import shutil
import threading

import numpy as np
import pytest
from serving.handmade import ROW, Handmade, damage

import longtail as lt
from longtail.bundle import parts, writer
from longtail.bundle.directory import Bundle, Origin
from longtail.bundle.writer import SupersededError
from longtail.errors import CheckpointError, LongtailWarning, StorageError
from longtail.serving import follower
from longtail.serving.follower import Follower
from longtail.serving.predictor import Predictor


def state(predictor):
    return predictor.version, predictor.predict([ROW])["score"].item()


def test_deltas_bring_rows_removals_and_weights(bundle):
    predictor = Predictor(bundle.path)
    assert state(predictor) == (1, 111.5)
    bundle.publish({"ann": 3, "new": 5})
    assert state(predictor) == (1, 111.5)
    assert predictor.refresh()
    assert state(predictor) == (2, 113.5)
    bundle.publish({}, removed=["red"])
    bundle.publish({7: 11}, removed=[7], bias=1000)
    assert predictor.refresh()
    assert not predictor.refresh()
    assert state(predictor) == state(Predictor(bundle.path)) == (4, 1014.5)
    assert state(Predictor(bundle.path, version=3)) == (3, 13.5)
    assert Bundle(bundle.path).manifest(4).parent.version == 3


def test_a_request_keeps_its_version_and_the_overlay_merges_when_it_ends(bundle):
    following = Follower(bundle.path)
    old = following.pin()
    bundle.publish({"ann": 3}, removed=["red"], bias=1000)
    following.refresh()
    columns = {name: [value] for name, value in ROW.items()}
    assert old.score(columns)["score"] == 111.5
    assert len(following.current.view.layers(None)) == 2
    following.unpin(old)
    following.release_retired()
    assert len(following.current.view.layers(None)) == 1
    assert following.current.score(columns)["score"] == 1013.5


def _drop(made, other):
    shutil.rmtree(made.folder(3))


def _repeat(made, other):
    shutil.rmtree(made.folder(3))
    shutil.copytree(made.folder(2), made.folder(3))


def _swap(made, other):
    made.folder(3).rename(made.folder(9))
    made.folder(4).rename(made.folder(3))
    made.folder(9).rename(made.folder(4))


def _truncate(made, other):
    file = made.folder(3) / "changes0.arrow"
    file.write_bytes(file.read_bytes()[:-9])


def _foreign(made, other):
    shutil.rmtree(made.folder(3))
    shutil.copytree(other.folder(3), made.folder(3))


BREAKAGES = {
    "dropped": (_drop, "v00000003/manifest.json is missing"),
    "repeated": (_repeat, "is version 2's"),
    "swapped": (_swap, "rename its folder back"),
    "truncated": (_truncate, "v00000003/changes0.arrow is damaged"),
    "flipped": (lambda made, _: damage(made.folder(3) / "changes0.arrow"), "checksum"),
    "bad manifest": (lambda made, _: damage(made.folder(3) / "manifest.json"), "is damaged"),
    "foreign": (_foreign, "from another run"),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_broken_chain_is_refused_by_name_until_a_full_version_comes(name, bundle, tmp_path):
    live, other = Predictor(bundle.path), Handmade(tmp_path / "other")
    for step in (2, 3, 4):
        bundle.publish({"ann": step})
        other.publish({"ann": -step})
    breakage, reason = BREAKAGES[name]
    breakage(bundle, other)
    with pytest.warns(LongtailWarning, match="is refused") as caught:
        assert live.refresh()
    assert any(reason in str(one.message) for one in caught)
    assert state(live) == (2, 112.5)
    assert not live.refresh()  # And it does not warn again.
    with pytest.warns(LongtailWarning, match="is refused"):
        assert state(Predictor(bundle.path)) == (2, 112.5)
    with pytest.raises(CheckpointError):
        Predictor(bundle.path, version=4)
    assert bundle.publish({"ann": 5}, full=True) == 5
    assert live.refresh()
    assert state(live) == (5, 115.5)


def test_a_network_that_is_damaged_or_will_not_run_is_refused(bundle, monkeypatch):
    live = Predictor(bundle.path)
    bundle.publish({"ann": 2})
    damage(bundle.folder(2) / "network0.onnx")
    network = bundle.network
    monkeypatch.setattr(bundle, "network", lambda: network().replace(b"price", b"pryce"))
    bundle.publish({"bob": 3})
    with pytest.warns(LongtailWarning) as caught:
        assert not live.refresh()
    assert ["will not run" in str(one.message) for one in caught] == [True, False]
    assert state(live) == (1, 111.5)
    monkeypatch.undo()
    bundle.publish({})
    assert live.refresh()
    assert state(live) == (4, 112.5)


def test_a_version_that_was_half_copied_is_taken_once_it_is_whole(bundle, monkeypatch):
    monkeypatch.setattr(follower, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(follower, "_RETRY_SHARE", float("inf"))
    live = Predictor(bundle.path)
    bundle.publish({"ann": 2})
    file = bundle.folder(2) / "changes0.arrow"
    moved = file.rename(bundle.path.parent / "late")
    with pytest.warns(LongtailWarning, match="is missing"):
        live.refresh()
    moved.rename(file)
    assert live.refresh()
    assert state(live) == (2, 112.5)


def test_a_writer_starts_again_in_full_when_its_chain_has_lost_a_version(bundle):
    bundle.publish({"ann": 2})
    bundle.publish({"bob": 3})
    shutil.rmtree(bundle.folder(2))
    bundle.publish({7: 11})
    assert state(Predictor(bundle.path)) == (4, 113.5)


def test_a_writer_starts_again_in_full_after_a_damaged_delta(bundle):
    live = Predictor(bundle.path)
    bundle.publish({"ann": 2})
    damage(bundle.folder(2) / "changes0.arrow")
    bundle.publish({7: 11})
    assert live.refresh()
    assert state(live) == (3, 113.5)


def test_a_number_that_is_used_again_is_not_mistaken_for_the_old_version(bundle):
    bundle.publish({"ann": 2})
    live = Predictor(bundle.path)
    shutil.rmtree(bundle.folder(2))
    Handmade(bundle.path).publish({"ann": 9})
    assert live.refresh()
    assert state(live) == (2, 9.5)
    shutil.rmtree(bundle.path)
    assert not live.refresh()
    Handmade(bundle.path).publish({"ann": 4})
    assert live.refresh()
    assert state(live) == (1, 4.5)


def test_numbers_may_start_again_in_an_emptied_folder(bundle):
    for row in (2, 3, 4):
        bundle.publish({"ann": row}, full=True)
    live = Predictor(bundle.path)
    for folder in list(bundle.path.glob("v*")):
        shutil.rmtree(folder)
    for version in (1, 2, 3):
        assert bundle.publish({"ann": 10 * version}, full=True) == version
        assert live.refresh()
        assert state(live) == (version, 110.5 + 10 * version)
    shutil.rmtree(bundle.folder(3))
    assert not live.refresh()
    Handmade(bundle.path).publish()
    with pytest.raises(SupersededError):
        bundle.publish()


@pytest.mark.parametrize("pinned", [None, 1])
def test_rows_that_are_lost_are_loaded_again_in_full(bundle, pinned, monkeypatch):
    following = Follower(bundle.path, version=pinned)
    lost = following.current.view
    monkeypatch.setattr(type(lost), "failed", property(lambda view: view is lost))
    (base,) = lost.layers(None)
    bundle.publish({"ann": 2})
    assert following.refresh()
    assert following.current.number == (pinned or 2)
    assert base not in following.current.view.layers(None)


def test_long_chains_are_cut_short_without_a_reload_and_an_export_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_DELTAS", 2)
    monkeypatch.setattr(writer, "PERIODS", ())
    Handmade(tmp_path).publish()
    made = Handmade(tmp_path, origin=Origin(by="train"))
    made.publish()
    live, lagging = Follower(tmp_path), Predictor(tmp_path)
    routes = live.current.routes
    for version in range(3, 13):
        made.publish({"ann": version}, removed=["red"])
        if version % 3 != 1:
            assert live.refresh()
    assert live.current.routes is routes
    assert Bundle(tmp_path).versions() == [1, 8, 9, 10, 11, 12]
    assert lagging.refresh()
    assert state(lagging) == state(Predictor(tmp_path)) == (12, 22.5)
    assert live.current.score({name: [value] for name, value in ROW.items()})["score"] == 22.5


def test_a_full_version_is_loaded_whole_when_its_shortcut_is_damaged(bundle, monkeypatch):
    monkeypatch.setattr(writer, "MAX_DELTAS", 0)
    live = Predictor(bundle.path)
    bundle.publish({"ann": 2})
    damage(bundle.folder(2) / "changes0.arrow")
    assert live.refresh()
    assert state(live) == (2, 112.5)


def test_another_run_swaps_features_and_network_and_the_first_then_stops(bundle):
    live = Predictor(bundle.path)
    Handmade(bundle.path, ids=("user", "shop"), dim=5).publish({"ann": 2, "x": 30}, bias=1000)
    assert live.refresh()
    assert live.columns == ["user", "shop", "tags", "price"]
    assert live.predict([ROW | {"shop": "x"}])["score"] == 1032.5
    with pytest.raises(SupersededError, match="version 2"):
        bundle.publish({"ann": 5})
    assert Bundle(bundle.path).folders() == [1, 2]


def test_a_failed_write_leaves_the_bundle_as_it_was(bundle, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Bundle, "finish", full_disk)
        with pytest.raises(StorageError, match=r"cannot write to the bundle.*No space"):
            bundle.publish({"ann": 2})
    assert Bundle(bundle.path).folders() == [1]
    assert bundle.publish({"ann": 2}) == 2


def test_a_writer_waits_for_another_to_finish(bundle):
    with Bundle(bundle.path).writing():
        waiting = threading.Thread(target=bundle.publish)
        waiting.start()
        waiting.join(0.2)
        assert waiting.is_alive()
    waiting.join()
    assert Predictor(bundle.path).version == 2


def test_rows_are_split_among_files_and_a_url_works(monkeypatch, tmp_path):
    monkeypatch.setattr(parts, "PART_BYTES", 1)
    made = Handmade(url := f"memory://{tmp_path.name}/bundle")
    made.publish()
    live = Predictor(url)
    made.publish({"ann": 5, "red": 0.25}, removed=["red", 7])
    assert len(Bundle(url).manifest(2).rows) == 2
    assert live.refresh()
    assert state(live) == (2, 5.75)


def test_what_is_not_a_bundle_is_neither_read_nor_written(tmp_path, bundle):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(lt.LongtailError, match="is not a bundle"):
            Handmade(path)
    for path in (tmp_path, tmp_path / "notes.txt", tmp_path / "nowhere"):
        with pytest.raises(lt.LongtailError, match="is not a bundle"):
            Predictor(path)
    with pytest.raises(lt.LongtailError, match="has no version 7; it has 1 to 1"):
        Predictor(bundle.path, version=7)
    damage(bundle.folder(1) / "layout.json")
    with pytest.raises(lt.LongtailError, match=r"(?s)no version of .* can be loaded.*layout.json"):
        Predictor(bundle.path)


def test_concurrent_calls_each_see_one_whole_version(bundle):
    """Version n has rows that add up to 50 n, and a bias of -49 n."""
    keys = list(range(100, 150))
    bundle.publish(dict.fromkeys(keys, 2), bias=-98)
    following, done, seen = Follower(bundle.path), threading.Event(), []
    columns = {"user": [None], "item": [None], "tags": [keys] * 40, "price": [0]}

    def ask():
        while not done.is_set():
            version = following.pin()
            seen.append((version.number, version.score(columns)["score"]))
            following.unpin(version)

    threads = [threading.Thread(target=ask) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for n in range(3, 20):
            bundle.publish(
                dict.fromkeys(keys, n) | {1000 + n * 500 + i: 1 for i in range(500)}, bias=-49 * n
            )
            following.refresh()
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert len({number for number, _ in seen}) > 1
    assert all(np.all(scores == number) for number, scores in seen)
