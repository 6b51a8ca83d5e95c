"""The kernels compile with no GPU, and asking for one that is not there is a clear error."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import longtail as lt
from longtail.errors import StateError


@pytest.mark.parametrize("flags", [[], pytest.param(["--every"], marks=pytest.mark.slow)], ids=str)
def test_the_kernels_compile_for_sm_90_with_exact_arithmetic(flags):
    from longtail.device.launch import TILES

    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), *flags]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reports = list(map(json.loads, result.stdout.splitlines()))
    assert {report["kernel"] for report in reports if report["bytes"]} == set(TILES)
    assert [report for report in reports if report["inexact"]] == []


def _tiered():
    return lt.nn.Embedding(lt.Table(2, name="t", storage=lt.storage.Device("1GiB")))


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("longtail.device._is_interpreted", lambda: False)
    with pytest.raises(StateError, match="Device tier of table 't' needs a CUDA GPU"):
        _tiered()
    if not torch.version.cuda:
        with pytest.raises(StateError, match="needs a CUDA GPU, but this torch is built for CPUs"):
            lt.nn.Embedding(lt.Table(2)).to("cuda")


def test_without_the_extra(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("longtail.device.find_spec", lambda name: None)
    with pytest.raises(StateError, match=r"pip install triton$"):
        _tiered()


def test_training_on_the_host_loads_no_kernel():
    code = (
        "import sys, longtail as lt\n"
        "module = lt.nn.Embedding(lt.Table(2)).to('cpu')\n"
        "optimizer = lt.optim.SGD([module.table])\n"
        "module([1]).sum().backward(), lt.clip_grad_norm_(module, 1), optimizer.step()\n"
        "print([name for name in sys.modules if name.startswith('longtail.device.')])"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr
