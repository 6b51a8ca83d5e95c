"""With a GPU these tests run on it, and without one in Triton's interpreter."""

import dataclasses
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from longtail import _core

HAS_GPU = torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail if there is no GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "real_tiles: the interpreter uses a GPU's tile sizes")
    if config.getoption("--require-cuda", False) and not HAS_GPU:
        raise pytest.UsageError(f"torch {torch.__version__} finds no CUDA GPU")


def pytest_report_header():
    gpu = torch.cuda.get_device_name() if HAS_GPU else "none, so Triton's interpreter"
    return f"GPU: {gpu}; the host's kernels: {_core.current_isa()}"


@pytest.fixture(autouse=True)
def _has_what_it_needs(request):
    if find_spec("triton") is None:
        pytest.skip("needs Triton")
    if request.node.get_closest_marker("cuda") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU; `make gpu-check` runs it")


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.cuda) if HAS_GPU else "interpreter"])
def device(request, monkeypatch, _has_what_it_needs):
    """All scratch memory starts as NaN, so that a read of what nothing wrote shows."""
    from longtail.device import launch
    from longtail.device.link import Link

    for name in ("empty", "pinned"):
        monkeypatch.setattr(Link, name, _poisoned(getattr(Link, name)))
    monkeypatch.setattr(torch, "empty", _poisoned(torch.empty))
    if HAS_GPU:
        yield torch.device("cuda", 0)
        return
    if not request.node.get_closest_marker("real_tiles"):  # The interpreter's cost is by the tile.
        tall = {name: tile | {"ROWS": 512} for name, tile in launch.TILES.items()}
        monkeypatch.setattr(launch, "TILES", tall)
    _spare_the_interpreter(monkeypatch)
    with np.errstate(all="ignore"):  # It computes on masked lanes too.
        yield torch.device("cpu")


def _spare_the_interpreter(monkeypatch):
    """Drops work that has no effect: overflow tests that only a debugging build acts on, and
    patching Triton's language again in every helper, after the launch has."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)

    def call(self, *arguments, full=InterpretedFunction.__call__, **options):
        if self.fn.__module__.startswith("longtail"):
            return self.rewrite()(*arguments, **options)
        return full(self, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "__call__", call)


def _poisoned(allocate):
    def wrapper(*arguments, **options):
        tensor = allocate(*arguments, **options)
        if tensor.dtype in (torch.float32, torch.int32) and tensor.ndim:
            tensor.detach().view(torch.float32).fill_(torch.nan)
        return tensor

    return wrapper
