"""The programs in examples/ run, and learn what they say."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
ON_LOOPBACK = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"


def numbers(name, out, pattern, *launcher):
    """Those of each line that it prints and `pattern` matches."""
    command = [sys.executable, *launcher, EXAMPLES / name, out]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [tuple(map(float, match.groups("0"))) for match in re.finditer(pattern, printed)]


def test_own_model(tmp_path):
    [(liked, disliked)] = numbers("own_model.py", tmp_path, r"(\S+) for item 2, (\S+) for item 3")
    assert liked > 0.9 > 0.1 > disliked


@pytest.mark.slow
def test_online(tmp_path):
    first, *_, (hit, flop) = numbers("online.py", tmp_path, r"hit (\S+), flop (\S+)")
    assert first[0] == first[1]
    assert hit > flop + 0.3


@pytest.mark.slow
def test_movielens(tmp_path):
    scores = [score for (score,) in numbers("movielens.py", tmp_path, r"(?m)^  (0\.\d\d)  \S")]
    assert len(scores) == 10
    assert scores == sorted(scores, reverse=True)
    assert scores[0] > scores[-1]


@pytest.mark.slow
def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node", "2", *ON_LOOPBACK
    pattern = r"holds (\d+) users(?:, and gets (\d+)%)?"
    *shards, (users, right) = numbers("two_ranks.py", tmp_path, pattern, *torchrun)
    assert len(shards) == 2
    assert sum(held for held, _ in shards) == users == 200
    assert right > 95
