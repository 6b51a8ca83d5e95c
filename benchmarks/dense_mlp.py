"""DeepFM's MLP alone, forward and backward, under each compiler.

MXNet needs an old NumPy, so it runs in the Python that MXNET_PYTHON names, and takes its turns
through a pipe.
"""

import contextlib
import copy
import os
import subprocess
from collections.abc import Callable

import torch

import longtail as lt
from benchmarks import networks
from benchmarks.harness import interleave, print_table
from benchmarks.workloads import BATCH, THREADS

WIDTHS = (networks.FEATURES * networks.DIM + networks.NUMBERS, 400, 400, 400, 1)

_MXNET = f"""
import sys
import mxnet as mx

widths, nets = {WIDTHS}, []
for static in (False, True):
    nets.append(net := mx.gluon.nn.HybridSequential())
    net.add(*(mx.gluon.nn.Dense(width, activation="relu") for width in widths[1:-1]))
    net.add(mx.gluon.nn.Dense(widths[-1]))
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=static, static_shape=static)
x, grad = (mx.nd.random.normal(shape=({BATCH}, width)) for width in (widths[0], widths[-1]))
x.attach_grad()
for line in sys.stdin:
    with mx.autograd.record():
        y = nets[int(line)](x)
    y.backward(grad)
    mx.nd.waitall()
    print(flush=True)
"""


def _torch_step(net: torch.nn.Module) -> Callable[[int], None]:
    x, grad = torch.randn(BATCH, WIDTHS[0], requires_grad=True), torch.randn(BATCH, WIDTHS[-1])

    def step(_: int) -> None:
        net(x).backward(grad)
        net.zero_grad()
        x.grad = None

    return step


def _mxnet_step(process: subprocess.Popen, static: bool) -> Callable[[int], None]:
    def step(_: int) -> None:
        print(int(static), file=process.stdin, flush=True)
        if not process.stdout.readline():
            raise RuntimeError("MXNet has stopped")

    return step


def main() -> None:
    net = networks.mlp(*WIDTHS)
    variants = {
        "lt.compile": lt.compile,
        "lt.compile, static_alloc=False": lambda one: lt.compile(one, static_alloc=False),
        "eager": lambda one: one,
        "Inductor": torch.compile,
    }
    steps = {name: _torch_step(wrap(copy.deepcopy(net))) for name, wrap in variants.items()}
    steps["GEMM floor"] = networks.gemm_floor(net)
    with contextlib.ExitStack() as stack:
        if python := os.environ.get("MXNET_PYTHON"):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            environment = os.environ | {"OMP_NUM_THREADS": str(THREADS)}
            process = subprocess.Popen([python, "-c", _MXNET], env=environment, **pipes)
            stack.enter_context(process)
            steps["MXNet, static_alloc and static_shape"] = _mxnet_step(process, True)
            steps["MXNet, hybridized"] = _mxnet_step(process, False)
        else:
            print("MXNet is left out, since MXNET_PYTHON is not set; docs/performance.md says how.")
        interleave(steps, 1, 3)
        ms = interleave(steps, 6, 5)
    rows = [[name, f"{time:.1f}", f"{time / ms['GEMM floor']:.2f}"] for name, time in ms.items()]
    print_table("One MLP, forward and backward", ["", "ms", "÷ floor"], rows)
