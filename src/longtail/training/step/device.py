"""The hardware that a run trains on: its GPU, its random numbers, and bfloat16 on its CPU."""

import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

import longtail
from longtail import _core
from longtail.config.run import ResolvedConfig, RunConfig
from longtail.cpus import cpu_flags
from longtail.device import limit_of, require
from longtail.distributed.link import launched_ranks
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.models.custom import CustomOptions
from longtail.table.discovery import tables

_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # On x86 and on ARM.


def warn_if_slow() -> None:
    """Warns if this CPU would have to emulate bfloat16."""
    if _FLAGS.isdisjoint(cpu_flags()):
        warnings.warn(
            f"no bfloat16 instructions (AVX-512 BF16, AMX or ARM BF16) were found on this "
            f"{platform.machine()} CPU, so train.precision=bfloat16 is emulated and far slower "
            "than float32; set it to float32",
            LongtailWarning,
            stacklevel=2,
        )


def _found(setting: str) -> torch.device:
    """The device that `train.device` names, if this machine has it."""
    kind, _, number = setting.partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    require(f"--device {setting}", gpu=int(number or 0))
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def name(setting: str) -> str:
    """The name of the device's model, such as the kind of GPU."""
    device = _found(setting)
    return "cpu" if device.type == "cpu" else torch.cuda.get_device_name(device)


@contextmanager
def prepared(config: RunConfig) -> Iterator[None]:
    """Seeds the run's generators and sets torch up for its GPU, until the block ends."""
    device = _found(config.train.device)
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus), ExitStack() as stack:
        torch.default_generator.manual_seed(config.seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(config.seed)
            stack.enter_context(_deterministic(strict=not isinstance(config.model, CustomOptions)))
            # Handing each backward pass to the GPU's own thread slows a small step.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


@contextmanager
def _deterministic(*, strict: bool) -> Iterator[None]:
    """Fixes the order of sums. Unless `strict`, an operator that cannot only gives a warning."""
    memory: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), memory.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(max(mode, 1 + strict))
    memory.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        memory.fill_uninitialized_memory = fills


def move(model: torch.nn.Module, dense: torch.optim.Optimizer, setting: str) -> torch.device:
    """Puts a model on the run's device. It is made on the CPU, so it starts alike anywhere."""
    device = _found(setting)
    if device.type != "cpu":
        model.to(device)
        dense.load_state_dict(dense.state_dict())  # Takes its state to where the weights are.
    elif any(map(limit_of, tables(model).values())):
        raise InvalidValueError(
            "the `storage` settings have a device tier, but the run is on the CPU; add "
            "--device cuda, or remove the tier"
        )
    return device


class RandomState:
    """The generators that draw dropout masks, as a checkpoint takes them: the CPU's and a GPU's."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._gpu = device if device and device.type == "cuda" else None

    def state_dict(self) -> dict[str, Any]:
        gpu = {"cuda": torch.cuda.get_rng_state(self._gpu)} if self._gpu else {}
        return {"cpu": torch.get_rng_state()} | gpu

    def load_state_dict(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["cpu"])
        if self._gpu and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], self._gpu)


def platform_of(config: ResolvedConfig) -> dict[str, str]:
    """Describes what, besides the config and the data, decides the last bits of a run's result."""
    return {
        "longtail": longtail.__version__,
        "torch": str(torch.__version__),
        "device": name(config.train.device),
        "threads": str(torch.get_num_threads()),
        "ranks": str(launched_ranks()),
        "instruction set": _core.current_isa(),
    }
