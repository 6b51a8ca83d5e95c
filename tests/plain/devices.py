"""Puts modules on the device under test: a GPU, or Triton's interpreter on the CPU."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch

from longtail.nn.module import TableModule


def put(model, device):
    """None leaves it on the host."""
    if device is not None and device.type == "cuda":
        return model.to(device)
    for module in model.modules():
        if isinstance(module, TableModule):
            module._device = device
    return model


def seen_from_the_host(module, device):
    """The module on the device, with its output brought back."""
    module.register_forward_hook(lambda _module, _inputs, out: out.cpu())
    return put(module, device)


def same_bits(a, b):
    return torch.equal(a.detach().cpu().view(torch.int32), b.detach().cpu().view(torch.int32))


@contextlib.contextmanager
def under_test(real_tiles=False):
    """All scratch memory starts as NaN, so that a read of what nothing wrote shows."""
    from longtail.device import launch
    from longtail.device.link import DeviceLink

    # The interpreter computes on masked lanes too.
    with pytest.MonkeyPatch.context() as monkeypatch, np.errstate(all="ignore"):
        for name in ("empty", "pinned"):
            monkeypatch.setattr(DeviceLink, name, _poisoned(getattr(DeviceLink, name)))
        monkeypatch.setattr(torch, "empty", _poisoned(torch.empty))
        if not torch.cuda.is_available():
            _spare_the_interpreter(monkeypatch)
            if not real_tiles:  # Its cost is by the tile.
                tall = {name: tile | {"ROWS": 512} for name, tile in launch.TILES.items()}
                monkeypatch.setattr(launch, "TILES", tall)
        yield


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
