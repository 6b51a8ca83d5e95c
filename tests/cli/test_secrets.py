"""No password or signature of a URL is stored or shown."""

import json
import sys
import traceback
import warnings

import pytest
from plain.ranks import on_ranks
from plain.runs import signal_in_step, write_logs
from plain.vault import guarded_server

import longtail as lt
from longtail import cli
from longtail.data.formats.options import Reading
from longtail.data.streams.folder import FolderFeed
from longtail.distributed import WorkQueue
from longtail.errors import LongtailWarning, StorageError
from longtail.urls import is_redacted, redacted

QUICK = "--label click --epochs 1 --batch-size 128 --model lr --set train.compile=false"
FORMS = {
    "password": "http://me:{secret}@{host}/{name}",
    "signature": "http://{host}/{name}?expires={secret}0&sig={secret}",
    "one path": "http://{host}/get?file={name}&sig={secret}",
    "chained": "simplecache::http://me:{secret}@{host}/{name}",
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return write_logs(tmp_path_factory.mktemp("logs"), train=1500, valid=500)


@pytest.fixture
def server(logs):
    with guarded_server(logs, "hunter2") as server:
        yield server


@pytest.fixture
def longtail(tmp_path, monkeypatch, capsys):
    """Runs a command, checks all that it shows and leaves, and returns what it showed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(command, status=0):
        monkeypatch.setattr(sys, "argv", ["longtail", *command.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        shown = "".join(capsys.readouterr())
        assert ended.value.code == status, shown
        assert "hunter" not in shown
        for file in (path for path in tmp_path.rglob("*") if path.is_file()):
            assert b"hunter" not in file.read_bytes(), file
        return shown

    return run


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:hunter2@h:8000/a.csv", "https://***@h:8000/a.csv"),
        ("ftp://me@x.org:hunter @#?2@h/a@b.csv", "ftp://***@h/a@b.csv"),
        ("s3://AKIA:hunter/2+@bucket/a", "s3://***@bucket/a"),
        ("https://hunter2@h/a.csv", "https://***@h/a.csv"),
        ("rediss://:hunter2@h:6379/0", "rediss://***@h:6379/0"),
        ("unix:///redis.sock?db=0&password=hunter", "unix:///redis.sock?***"),
        ("https://h/my log.csv?X-Amz-Date=2026&X-Amz-Signature=ab", "https://h/my log.csv?***"),
        ("https://h/R&D/a.csv?sig=hunter", "https://h/R&***"),
        ("https://h/a.csv?t=Hunter2", "https://h/a.csv?***"),
        ("https://h/a.csv?hunter2hunter2", "https://h/a.csv?***"),
        ("zip://a.csv::https://me:hunter2@h/a.zip?sig=1", "zip://a.csv::https://***@h/a.zip?***"),
        ("cannot read 'https://h/a?sig=hunter2': 403", "cannot read 'https://h/a?***': 403"),
    ],
)
def test_a_secret_is_masked(url, expected):
    assert redacted(url) == redacted(expected) == expected
    assert is_redacted(expected)
    assert str(StorageError(url)) == str(LongtailWarning(url)) == expected


@pytest.mark.parametrize(
    "url",
    [
        "https://h:8000/bundle@3?day=3&format=csv",
        "s3://bucket/day=?/key=1/part-??-of-000000000100.csv",
        "abfs://container@account/a.csv",
        "github://org:repo@main/a.csv",
        "kafka://a:1,b:2/topic",
        "/data/me:you@home/a?token=b",
    ],
)
def test_a_place_without_a_secret_is_left_whole(url):
    assert redacted(url) == url


@pytest.mark.parametrize("form", FORMS)
def test_a_run_keeps_no_secret_and_resumes_with_a_new_one(longtail, server, logs, tmp_path, form):
    def url(name):
        return FORMS[form].format(secret=server.secret, host=server.host, name=name)

    def command():
        return f"train {url('train.csv')} --valid {url('valid.csv')} {QUICK} --out run"

    for _ in range(2):
        with signal_in_step(3):
            assert longtail(command(), 143).endswith("To resume, run the same command\n")
    stored = longtail("train --config run/config.toml --out run", 2)
    assert "stored without its password or signature; give the whole URL again" in stored
    server.secret = "hunter3"
    assert "at epoch 1, step 6" in longtail(command())
    longtail(f"train {logs}/train.csv --valid {logs}/valid.csv {QUICK} --out local")
    scores = longtail(f"predict run {url('valid.csv')}")
    assert scores == longtail(f"predict local {logs}/valid.csv")


@pytest.mark.parametrize("form", ["vault://me:hunter2@host{}", "vault://host{}?sig=hunter2"])
def test_runs_and_bundles_may_be_behind_a_secret(longtail, logs, tmp_path, form):
    run, warm, bundle = (form.format(tmp_path / name) for name in ("run", "warm", "bundle"))
    table = lt.Table(16)
    table.upsert([1], [[1.0] * 16])
    table.to_parquet(vectors := form.format(tmp_path / "vectors.parquet"))
    train = f"train {logs}/train.csv {QUICK} --model wdl"
    train += f" --set tables.features.user_id.vectors={vectors}"
    with signal_in_step(3):
        longtail(f"{train} --out {run}", 143)
    assert "Resuming vault://" in longtail(f"{train} --out {run}")
    shown = longtail(f"{train} --out {warm} --warm-start {run} --publish {bundle}")
    assert "loaded   everything" in shown
    assert "its rows now come from" not in shown
    longtail(f"export {warm} --out {bundle}")
    longtail(f"predict {bundle} {logs}/valid.csv --out {form.format(tmp_path / 'scores.csv')}")
    assert (
        repr(
            lt.train(logs / "train.csv", label="click", epochs=1, out=form.format(tmp_path / "py"))
        ).count("***")
        == 1
    )


def test_no_error_shows_a_secret(longtail, server, logs):
    for url in (
        f"http://me:hunter1@{server.host}/train.csv",
        f"http://{server.host}/train.csv?sig=hunter1",
        f"http://{server.host}/?sig=hunter2",
        f"kafka://me:hunter2@{server.host}/topic",
        f"ftp://me:hunter2/x@{server.host}/a.csv",
        "nowhere://me:hunter2@host/a.csv",
    ):
        longtail(f"train {url} {QUICK} --out run", 2)
        longtail(f"train {logs}/train.csv {QUICK} --config {url} --out run", 2)
        longtail(f"train {logs}/train.csv {QUICK} --warm-start {url} --out run", 2)
        longtail(f"predict {url} {logs}/train.csv", 2)
        longtail(f"inspect run {url}", 2)
        for call in (
            lambda url: lt.train(url, label="click", out="run"),
            lambda url: lt.train(logs / "train.csv", label="click", out=url),
            lambda url: lt.train(config=url, out="run"),
            lt.Predictor,
            lt.Table.from_parquet,
            lt.Table(1).to_parquet,
        ):
            with pytest.raises(lt.LongtailError) as caught:
                call(url)
            assert "hunter" not in "".join(traceback.format_exception(caught.value))


def test_a_followed_folder_keeps_its_place_under_a_new_password(server):
    def feed():
        return FolderFeed(f"http://me:{server.secret}@{server.host}/", Reading())

    first = feed()
    assert len(first.take(100, None)) == 100
    position = json.dumps(first.position())
    assert "hunter" not in position
    expected = first.take(100, None).cells
    server.secret = "hunter3"
    with_the_old_one = position.replace("***", "me:hunter2")  # As a released run stored it.
    for stored in (position, with_the_old_one):
        (second := feed()).seek(json.loads(stored))
        assert second.take(100, None).cells == expected
        second.close()
    first.close()


def test_work_is_handed_out_with_the_newest_signature(server):
    state = WorkQueue(f"http://{server.host}/train.csv?sig=hunter2").state_dict()
    server.secret = "hunter3"
    (queue := WorkQueue(url := f"http://{server.host}/train.csv?sig=hunter3")).load_state_dict(
        state
    )
    assert queue.take("worker").data == [url]


def _follow_from(rank, size, source, folder, out):
    import plain.vault  # noqa: F401

    settings = {"online.stop_when_idle": 0}
    return lt.train(
        folder, label="click", follow=True, warm_start=source, out=out, settings=settings
    ).step


def test_every_rank_gets_the_whole_url(logs, tmp_path):
    lt.train(logs / "train.csv", label="click", model="lr", epochs=1, out=tmp_path / "source")
    source = f"vault://me:hunter2@host{tmp_path}/source"
    assert on_ranks(2, _follow_from, source, str(logs), str(tmp_path / "run")) == [2, 2]
