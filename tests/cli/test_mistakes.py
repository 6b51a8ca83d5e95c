"""What the commands say to the slips of a first day, in this process."""

import re
import shutil
import subprocess
import sys
import warnings

import fsspec
import pandas as pd
import pytest

import longtail as lt
from longtail import cli
from longtail.errors import LongtailWarning


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A log and its run, and the shell of a bundle."""
    home = tmp_path_factory.mktemp("mistakes")
    log = pd.DataFrame({"click": [0, 1] * 20, "user_id": [*"abcd"] * 10, "price": range(40)})
    log.to_csv(path := home / "log.csv", index=False)
    lt.train(
        path,
        valid=log.assign(price=log.price + 0.5),
        label="click",
        out=home / "run",
        model="lr",
        epochs=1,
    )
    (home / "bundle").mkdir()
    (home / "bundle/bundle.json").touch()
    (home / "typo.toml").write_text('label = "click"')
    return home


@pytest.fixture
def longtail(home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # `main` replaces it.

    def run(command, status=0):
        monkeypatch.setattr(sys, "argv", ["longtail", *command.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, errors = capsys.readouterr()
        assert ended.value.code == status, errors
        return errors if status else out

    yield run
    shutil.rmtree(home / "new", ignore_errors=True)


def test_the_version_is_the_packages(longtail):
    assert longtail("--version") == f"longtail {lt.__version__}\n"


def test_usage_names_the_arguments_as_the_manual_does(longtail):
    usage = longtail("evaluate --help").splitlines()[0]
    assert usage == "Usage: longtail evaluate [OPTIONS] RUN|BUNDLE DATA..."


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate rnu log.csv", "rnu is not a run: it does not exist"),
        ("evaluate log.csv run", "log.csv is not a run; "),
        ("export bundle --out new", "bundle is not a run, but a bundle"),
        ("inspect bundle", "bundle has no version"),
        ("train log.csv --label click --out new --warm-start bundle", "but a bundle"),
        ("train log.csv --out new --config typo.toml", "did you mean 'data.labels'"),
        ("train log.csv --label click,price --out new", "give 'click', 'price' one by one"),
        ("train log.csv --label click --ignore user_id,price --out new", "one by one"),
        ("predict run log.csv --keep user_id,price", "one by one"),
        ("train log.csv --label click --out new --memory 4", "the memory budget is 4 bytes"),
        ("predict run log.csv --out /dev/full", "cannot write /dev/full: .* No space left"),
        ("predict run memory://log.csv --out memory://log.csv", "also an input"),
    ],
)
def test_the_cause_is_named(longtail, command, message):
    assert re.search(f"^error: .*{message}", longtail(command, status=2), re.MULTILINE)


def test_a_bundle_that_is_absent_is_told_from_another_folder(home):
    with pytest.raises(lt.LongtailError, match="is not a bundle: it does not exist"):
        lt.Predictor(home / "nowhere")
    with pytest.raises(lt.LongtailError, match="is not a bundle; "):
        lt.Predictor(home / "run")


def test_predictions_go_to_a_url_and_not_to_a_folder_of_its_name(longtail, home):
    longtail("predict run log.csv --out memory://mistakes/scores.csv")
    written = fsspec.filesystem("memory").cat_file("/mistakes/scores.csv").decode()
    assert written == longtail("predict run log.csv")
    assert not (home / "memory:").exists()


def test_recall_is_not_left_out_in_silence(longtail):
    with pytest.warns(LongtailWarning, match="--recall-at was not used"):
        assert "AUC" in longtail("evaluate run log.csv --recall-at 5")


def test_inspect_tells_a_numbers_keys_from_its_values(longtail):
    assert "its buckets, not its values" in longtail("inspect run --table price.wide --key 7")
    assert "note" not in longtail("inspect run --table user_id.wide --key a")


def test_an_install_for_serving_says_what_it_cannot_do(home):
    code = "import sys; sys.modules['torch'] = None; from longtail.cli import main; main()"
    command = [sys.executable, "-c", code, "predict", "run", "log.csv"]
    done = subprocess.run(command, cwd=home, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("error: torch is not installed, so this Longtail can only read")
