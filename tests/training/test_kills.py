"""Signals to real `longtail train` processes, then the same command."""

import collections
import os
import random
import re
import shlex
import signal
import time

import pytest
from training import forking

from longtail.checkpoint.directory import Directory

FLAGS = (
    "--label click --batch-size 200 --set model.hidden=[64] --set data.shuffle_rows=2000 "
    "--set data.holdout=0.2 --set train.validate_every=12 --set train.patience=2"
)


@pytest.fixture(scope="module")
def command(logs):
    return lambda out, *more: ["train", logs / "train.csv", *FLAGS.split(), "--out", out, *more]


@pytest.fixture(scope="module")
def expected(command, outcome, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    log = finish(forking.start(command(folder / "run"), folder / "log"), folder / "log")
    assert all(event in log for event in ("epoch 2", "back to the best", "stopping"))
    return outcome(folder / "run")


def finish(process, log, status=0):
    process.join(50)
    text = log.read_text()
    assert process.exitcode == status, text
    assert "Traceback" not in text
    return text


def wait_for(text, log):
    deadline = time.monotonic() + 50
    while text not in log.read_text():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.002)


def moment_of(run):
    """What a killed trainer was doing, as far as its folder shows."""
    directory = Directory(run / "checkpoints")
    if (run / "result.json").exists():
        return "finishing"
    if directory.folders() != directory.versions():
        return "saving"
    return "training" if directory.versions() else "starting"


@pytest.mark.parametrize("kills", [6, pytest.param(100, marks=pytest.mark.slow)])
def test_sigkill_at_any_moment_changes_nothing(command, expected, outcome, tmp_path, kills):
    rng, log, moments = random.Random(kills), tmp_path / "log", collections.Counter()
    start = time.monotonic()
    finish(forking.start(command(tmp_path / "timed", "--checkpoint-every", 2), log), log)
    longest = (time.monotonic() - start) / 2
    while moments.total() < kills:
        run = tmp_path / f"run{rng.getrandbits(32)}"
        arguments = command(run, "--checkpoint-every", rng.choice([1, 2, 5, "0.02s"]))
        process = forking.start(arguments, log)
        while moments.total() < kills:
            process.join(rng.uniform(0, longest))
            process.kill()
            process.join()
            if process.exitcode != -signal.SIGKILL:
                break
            moments[moment_of(run)] += 1
            process = forking.start(arguments, log)
        finish(process, log)
        assert outcome(run) == expected
    print(f"{len(list(tmp_path.glob('run*')))} runs, killed while {dict(moments)}")
    assert moments["saving"] >= kills // 20


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_says_how_to_resume(command, expected, outcome, tmp_path, number):
    run, log = tmp_path / "my run", tmp_path / "log"
    process = forking.start(command(run), log)
    wait_for("step 12", log)
    os.kill(process.pid, number)
    *_, message, hint = finish(process, log, status=128 + number).splitlines()
    step = re.search(rf"Stopped by {number.name}, and saved at (step \d+)", message)[1]
    resumed = finish(forking.start(shlex.split(hint)[1:], log), log)
    assert re.match(rf"Resuming .* {step}\n", resumed)
    assert outcome(run) == expected


def test_a_second_signal_stops_at_once(command, tmp_path):
    log = tmp_path / "log"
    arguments = command(tmp_path / "run", "--set", "train.validate_every=100000", "--epochs", 1000)
    arguments += [
        "--set",
        "optimizer.fade=0",
        "--set",
        "tables.statistics=[]",
    ]  # Nor at epochs' ends.
    process = forking.start(arguments, log, forking.stall_saves)
    wait_for("because", log)
    time.sleep(1)
    process.terminate()
    wait_for("a second signal", log)
    time.sleep(0.2)
    process.terminate()
    finish(process, log, status=-signal.SIGTERM)


def test_a_refused_write_gives_one_message(command, expected, outcome, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    text = finish(forking.start(command(run), log, forking.limit_file_size), log, status=2)
    assert text.splitlines()[-1].startswith(f"error: cannot write to {run}: File too large.")
    finish(forking.start(command(run), log), log)
    assert outcome(run) == expected
