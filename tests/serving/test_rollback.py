"""Going back to a version, and which versions are there to go back to."""

import json
from datetime import UTC, datetime

import pytest
from serving.handmade import ROW, Handmade
from typer.testing import CliRunner

from longtail.bundle import writer
from longtail.bundle.directory import Bundle, BundleManifest, Origin, Shortcut
from longtail.bundle.writer import RolledBackError
from longtail.checkpoint.manifest import File, Parent
from longtail.cli import app
from longtail.errors import CheckpointError, InvalidValueError
from longtail.serving.predictor import Predictor

MIB, HOUR = 1 << 20, 3600


def longtail(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def score(predictor):
    predictor.refresh()
    return float(predictor.predict([ROW])["score"][0])


@pytest.fixture
def made(tmp_path):
    """Three versions of a trainer's, and their scores."""
    made = Handmade(
        tmp_path / "bundle",
    )
    for value in (1, 2, 3):
        made.origin = Origin(by="train", step=5 + value, auc={"click": 0.75})
        made.publish({"ann": value})
    made.scores = {n: score(Predictor(made.path, version=n)) for n in (1, 2, 3)}
    assert len(set(made.scores.values())) == 3
    return made


def test_each_rollback_goes_one_further_back_and_a_release_lets_the_trainer_go_on(made):
    server = Predictor(made.path)
    for version in (2, 1):
        assert f"Version {version} is live again" in longtail("rollback", made.path)
        assert score(server) == score(Predictor(made.path)) == made.scores[version]
    with pytest.raises(InvalidValueError, match="no earlier version"):
        longtail("rollback", made.path)
    with pytest.raises(RolledBackError, match="rolled back to version 1"):
        made.publish({"ann": 4})
    longtail("rollback", f"{made.path}@2")
    assert "may publish again" in longtail("rollback", made.path, "--release")
    assert "No rollback holds" in longtail("rollback", made.path, "--release")
    assert score(server) == made.scores[2]
    made.publish({"ann": 3})
    assert score(server) == made.scores[3]


def test_a_rollback_passes_over_what_a_run_published_on_its_way(made):
    for step in (20, 21, 22):
        made.origin = Origin(by="train", step=step, interim=step < 22)
        made.publish({"ann": step})
    assert longtail("versions", made.path).count("train, interim") == 2
    assert "Version 3 is live again" in longtail("rollback", made.path)


def test_an_export_is_a_persons_choice_and_ends_a_rollback(made):
    longtail("rollback", made.path, 1)
    Handmade(made.path).publish()
    assert not Bundle(made.path).rollback()


def test_a_version_that_is_damaged_or_absent_is_not_gone_back_to(made):
    (made.folder(2) / "network0.onnx").write_bytes(b"torn")
    for version, cause in [(2, "is damaged"), (9, "has no version 9; it has 1 to 3")]:
        with pytest.raises(CheckpointError, match=cause):
            longtail("rollback", made.path, version)
    assert Bundle(made.path).folders() == [1, 2, 3]
    assert "Version 1 is live again" in longtail("rollback", made.path)


def test_versions_lists_each_and_tells_which_is_live(made):
    longtail("rollback", made.path, 2)
    _, *lines, note = longtail("versions", made.path).splitlines()
    assert [line.split()[0] for line in lines] == ["1", "2", "3", "4"]
    assert "full" in lines[0]
    assert lines[-1].split()[-7:] == ["rollback,", "as", "2", "7", "click", "0.7500", "live"]
    assert note.startswith("Rolled back to version 2.")
    found = json.loads(longtail("versions", f"{made.path}@3", "--json"))
    assert (found["live"], found["rolled_back"]) == (4, True)
    assert [(one["version"], one["by"]) for one in found["versions"]] == [(3, "train")]


def test_a_version_can_be_named_wherever_a_bundle_is_read(made, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps(ROW))
    assert score(Predictor(f"{made.path}@1")) == made.scores[1]
    assert float(longtail("predict", f"{made.path}@2", rows).split()[1]) == made.scores[2]
    with pytest.raises(InvalidValueError, match="one version of a bundle"):
        Handmade(f"{made.path}@2")
    Handmade(tmp_path / "other@2").publish()
    assert Predictor(tmp_path / "other@2").version == 1


def test_restarts_neither_delete_the_version_before_nor_hide_it(made):
    for _ in range(10):
        Handmade(made.path, origin=Origin(by="train", step=9)).publish()
    assert "Version 3 is live again" in longtail("rollback", made.path)
    assert score(Predictor(made.path)) == made.scores[3]


def month_of_chains(size):
    """What is left after a full version and a delta every ten minutes, and one export."""
    kept, start = {}, 1_800_000_000
    for number in range(1, 30 * 144 * 2, 2):
        for version, parent in [(number, None), (number + 1, Parent(version=number, id=""))]:
            files = [File(name="x", size=MIB if parent else size, xxh64="")]
            kept[version] = BundleManifest(
                **{"run": "", "id": "", "version": version, "parent": parent, "networks": []},
                created=datetime.fromtimestamp(start + 300 * version, UTC).isoformat(),
                layout=None if parent else File(name="x", size=0, xxh64=""),
                rows=files,
                shortcut=None if parent else Shortcut(parent=Parent(version=0, id=""), rows=[]),
                origin=Origin(by="export" if version == 5 else "train"),
            )
        for version in writer.needless(kept):
            del kept[version]
    assert kept.pop(5)
    assert list(kept)[-4:] == list(range(number - 2, number + 2))
    return [(kept[number].time - kept[n].time) / HOUR for n in list(kept)[:-4]]


def test_a_version_stays_for_each_hour_of_a_day_and_each_day_of_a_week():
    ages = month_of_chains(MIB)
    assert len(ages) <= 6 + 24 + 7
    assert {int(age) for age in ages} >= set(range(23))
    assert {int(age / 24) for age in ages} >= set(range(6))


def test_large_versions_are_thinned_but_still_reach_back_days():
    ages = month_of_chains(10_000 * MIB)
    assert len(ages) == writer.MOST_COPIES
    assert ages[0] > 4 * 24
    assert ages[-1] < 1
    assert any(2 < age < 24 for age in ages)
