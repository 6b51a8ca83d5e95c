"""Two torchrun agents in network namespaces of their own, joined by one cable and nothing else."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from serving.handmade import until

from longtail.evaluation.runs import TrainedRun

pytestmark = pytest.mark.slow

ADDRESSES = ["192.0.2.1", "192.0.2.2"]


def inside(machine, *command):
    return ["nsenter", "--target", str(machine.pid), "--net", *map(str, command)]


def stop(process):
    for child in children(process):
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
    process.kill()
    process.wait()


def children(process):
    lists = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for file in lists for pid in file.read_text().split()]


@pytest.fixture
def machines():
    """Processes that each hold a namespace, which goes when they do."""
    tools = all(map(shutil.which, ["ip", "unshare", "nsenter"]))
    if not tools or subprocess.run(["unshare", "--net", "true"], check=False).returncode:
        pytest.skip("making network namespaces needs iproute2, and root")
    with ExitStack() as stack:
        pair, ours = [], os.readlink("/proc/self/ns/net")
        for _ in ADDRESSES:
            pair.append(holder := subprocess.Popen(["unshare", "--net", "sleep", "3600"]))
            stack.callback(stop, holder)
            until(lambda: os.readlink(f"/proc/{pair[-1].pid}/ns/net") != ours)
        cable = f"ip link add cable type veth peer name cable netns {pair[1].pid}"
        subprocess.run(inside(pair[0], *cable.split()), check=True)
        for machine, address in zip(pair, ADDRESSES, strict=True):
            for words in (
                f"addr add {address}/24 dev cable",
                "link set cable up",
                "link set lo up",
            ):
                subprocess.run(inside(machine, "ip", *words.split()), check=True)
        yield pair


def train(machines, clicks, out, meanwhile):
    job = ["-m", "longtail", "train", clicks / "train.csv", "--label", "click", "--out", out]
    job += ["--epochs", 3, "--batch-size", 64, "--checkpoint-every", 20]
    job += ["--set", "train.tensorboard=false", "--set", "train.patience=100"]
    log = out.with_suffix(".log")
    with ExitStack() as stack, open(log, "w") as file:
        agents = []
        for number, (machine, address) in enumerate(zip(machines, ADDRESSES, strict=True)):
            launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2]
            launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"{ADDRESSES[0]}:29400"]
            launcher += ["--rdzv-conf", f"is_host={int(number == 0)}", "--local-addr", address]
            launcher += ["--max-restarts", 3]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
            command = inside(machine, *launcher, *job)
            agents.append(subprocess.Popen(command, env=environment, stdout=file, stderr=file))
            stack.callback(stop, agents[-1])
        meanwhile(agents)
        assert [agent.wait(280) for agent in agents] == [0, 0], log.read_text()
    scores = TrainedRun(out).predict([clicks / "valid.csv"])
    return [score for part in scores for score in part["click"].to_pylist()], log.read_text()


def test_a_killed_rank_restarts_the_job_and_changes_no_result(machines, clicks, tmp_path):
    def kill_a_rank(agents):
        until(lambda: list(tmp_path.glob("cut/checkpoints/v0000000[3-9]/manifest.json")), 200)
        [rank] = children(agents[1])
        os.kill(rank, signal.SIGKILL)

    scores, log = train(machines, clicks, tmp_path / "cut", kill_a_rank)
    assert "Resuming" in log
    assert scores == train(machines, clicks, tmp_path / "whole", lambda _: None)[0]
