"""Puts modules on the device under test: a GPU, or Triton's interpreter on the CPU."""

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
