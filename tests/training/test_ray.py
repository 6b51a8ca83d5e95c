"""Workers and servers in real processes, on a Ray cluster that keeps to loopback."""

import contextlib
import functools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow.csv
import pytest
from plain import counting
from serving.handmade import until

import longtail as lt
from longtail.distributed.servers import cluster
from longtail.distributed.servers.actors import ServerLostError
from longtail.distributed.servers.group import Group
from longtail.errors import InvalidValueError, StateError
from longtail.evaluation.runs import TrainedRun
from longtail.training.logs.progress import Progress
from longtail.training.trainer import train

ROOT = Path(__file__).parents[2]
SMALL = ("model.hidden=[16]", "data.ignore=['item_id', 'category', 'price']")
LAST = "train.validate_every=1000"  # So that the best model is the last.


def pid_in(line):
    return int(re.search(r"process (\d+)", line)[1])


def trained_on_each_row(run, logs, times=1):
    """Whether each row's ids were counted once, and all the work items were finished so often."""
    devices = pyarrow.csv.read_csv(logs / "train.csv")["device"].value_counts().field("counts")
    counts = TrainedRun(run).model.tables_of("device")[0].to_arrow()["count"]
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    batches = sum(line["batches"] for line in lines if line["kind"] == "item")
    expected = sorted(devices.to_pylist())
    return (sorted(counts.to_pylist()), batches) == (expected, 32 * times)


def command(logs, out, *flags):
    data = [logs / "train.csv", "--valid", logs / "valid.csv", "--label", "click", "--out", out]
    settings = [f"--set={one}" for one in (*SMALL, LAST)]
    size = ["--epochs", "1", "--batch-size", "256", "--set=train.compile=false"]
    return [sys.executable, "-m", "longtail", "train", *data, *settings, *size, *flags]


@pytest.mark.slow
def test_a_local_cluster_touches_loopback_only(logs, tmp_path):
    """In a network namespace of its own, so that a failure here would reach nothing either."""
    alone = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    usable = all(map(shutil.which, ("unshare", "ip", "strace")))
    if not usable or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("it needs strace, and the right to make a network namespace")
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    traced = ["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", tmp_path / "trace"]
    subprocess.run([*alone, *traced, *command(logs, tmp_path / "run", "--ray=local")], check=True)
    trace = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]*)"', trace))
    assert "::ffff:127.0.0.1" in addresses or "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in trace
    assert trained_on_each_row(tmp_path / "run", logs)


def family(pid):
    """A process and all that it has started."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in file.read_text().split()]
    return [pid, *(each for child in children for each in family(child))]


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ctrl_c_saves_a_local_run_and_leaves_no_process(logs, tmp_path):
    """A terminal signals the whole process group, and so Ray's processes too."""
    run, said = tmp_path / "run", tmp_path / "said"
    line = command(
        logs, run, "--ray=local", "--workers=1", "--epochs=30", "--set=train.patience=30"
    )
    hears = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with (
        open(said, "w") as file,
        subprocess.Popen(line, stderr=file, process_group=0, preexec_fn=hears) as process,
    ):
        try:
            history = run / "metrics.jsonl"
            until(lambda: process.poll() or (history.exists() and history.read_text()), 300)
            started = family(process.pid)
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(120) == 130, said.read_text()
        finally:
            process.kill()
    text = said.read_text()
    assert "Traceback" not in text
    assert {pid_in(each) for each in text.splitlines() if " is process " in each} < set(started)
    until(lambda: not any(map(is_running, started)))
    step = re.search(r"Stopped by SIGINT, and saved at step (\d+)", text)[1]
    assert int(step) >= 4
    again = subprocess.run(line, stderr=subprocess.PIPE, text=True, check=True)
    assert re.search(f"Resuming .* step {step}\n", again.stderr)
    assert trained_on_each_row(run, logs, times=30)


@pytest.mark.slow
def test_the_command_joins_a_cluster_by_its_address(logs, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | cluster.private_settings(str(home))
    head = (
        "import sys, ray\n"
        "options = dict(include_dashboard=False, _node_ip_address='127.0.0.1', num_cpus=3)\n"
        "context = ray.init('local', num_gpus=0, resources={'TPU': 0}, **options)\n"
        "print(context.address_info['gcs_address'], flush=True)\n"
        "sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", head], env=environment, **pipes) as process:
        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        joining = command(logs, tmp_path / "run", f"--ray={address}")
        subprocess.run(joining, env=environment, check=True)
    assert trained_on_each_row(tmp_path / "run", logs)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_frappe_is_learned_as_well_with_a_worker_killed_and_one_slowed(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import asynchronous, public

    if not public.at_hand("frappe"):
        pytest.skip("the evaluation data is absent")
    alone, spread = asynchronous.on_frappe(), asynchronous.on_frappe(asynchronous.RAY, faults=True)
    assert "Worker 1 has died" in spread.log
    assert spread.auc > alone.auc - 0.003
    assert asynchronous.whole_epochs(spread) >= 2


@pytest.fixture(scope="module")
def local():
    before = os.environ.get("HOME"), signal.getsignal(signal.SIGTERM)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), os.pathsep)
        with cluster.connected("local") as actors:
            patch.undo()
            assert (os.environ.get("HOME"), signal.getsignal(signal.SIGTERM)) == before
            yield actors


@pytest.fixture
def kill(monkeypatch):
    """Kills the first process of that name once `steps` have been reported."""

    def arrange(name, steps):
        said, reported, step = [], [], Progress.step

        def step_and_kill(progress, *arguments):
            step(progress, *arguments)
            reported.append(None)
            if len(reported) == steps:
                line = next(line for line in said if line.startswith(f"{name} is process"))
                os.kill(pid_in(line), signal.SIGKILL)

        monkeypatch.setattr(Progress, "say", lambda _, line: said.append(line))
        monkeypatch.setattr(Progress, "step", step_and_kill)
        return said

    return arrange


def test_a_killed_worker_is_replaced(local, configure, logs, tmp_path, kill):
    said = kill("Worker 0", steps=1)
    crew = ("ray.address=local", "ray.workers=1", "ray.staleness=15", "train.compile=false")
    train(configure(*SMALL, LAST, *crew), tmp_path)
    assert any(line.startswith("Worker 0 has died") for line in said)
    assert trained_on_each_row(tmp_path, logs)


@pytest.mark.slow
def test_a_killed_server_restarts_the_job(local, configure, logs, tmp_path, kill):
    said = kill("Server 1", steps=16)
    crew = ("ray.address=local", "ray.servers=2", "ray.workers=1", "train.compile=false")
    train(configure(*SMALL, LAST, *crew, "train.checkpoint_every=4"), tmp_path)
    assert any("last checkpoint, since server 1 has died" in line for line in said)
    assert trained_on_each_row(tmp_path, logs)


@pytest.mark.slow
@pytest.mark.parametrize("update", ["gradient", "delta"])
def test_concurrent_workers_lose_no_update_while_other_ids_are_evicted(local, tmp_path, update):
    steps = 1000
    server = local.spawn("server 0", counting.CountingServer, 0, 1, update, {"idle": 20})
    counting.lower_one_row([server], update, -2, 1)  # The row exists from here on.
    threads = [
        threading.Thread(target=counting.lower_one_row, args=([server], update, n, steps))
        for n in range(4)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    own = counting.Counting()
    (group := Group([server], own.model, [own.optimizer], 120)).save(str(tmp_path), [], None)
    lt.load(tmp_path, own.model)
    assert own.table.lookup([0]).item() == -1 - 4 * steps
    assert own.table.stats().evicted > 3 * steps
    with pytest.raises(InvalidValueError, match="version must be"):
        group.call_all("load", str(tmp_path), lt.checkpoint.directory.Directory(tmp_path).run(), 0)
    server.stop()
    with pytest.raises(ServerLostError, match="server 0 has died"):
        [group.counts() for _ in range(1000)]


def test_a_cluster_that_is_not_there_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(StateError, match=f"cannot join the Ray cluster at {address}: .*refus"):
            cluster._join(address)
