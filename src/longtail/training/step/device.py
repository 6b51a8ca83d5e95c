"""The hardware that a run trains on: its GPU, its random numbers, and bfloat16 on its CPU."""

import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import longtail
from longtail import _core
from longtail.config.run import ResolvedConfig
from longtail.device import limit_of, require
from longtail.distributed.link import launched_ranks
from longtail.errors import InvalidValueError, LongtailWarning
from longtail.run import state
from longtail.table.discovery import tables
from longtail.training.step.local import Learner

CPU_INFO = Path("/proc/cpuinfo")
_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # As Linux names them, on x86 and on ARM.


def _has_instructions() -> bool:
    """Whether this CPU multiplies bfloat16 itself. Where that cannot be told, no."""
    try:
        words = CPU_INFO.read_text().split()
    except OSError:
        return False
    return not _FLAGS.isdisjoint(words)


def warn_if_slow() -> None:
    """For a run on the CPU that asks for bfloat16."""
    if not _has_instructions():
        warnings.warn(
            f"no bfloat16 instructions (AVX-512 BF16, AMX or ARM BF16) were found on this "
            f"{platform.machine()} CPU, so train.precision=bfloat16 is emulated and far slower "
            "than float32; remove the setting",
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
    """As far as it decides the last bits of the result."""
    device = _found(setting)
    return "cpu" if device.type == "cpu" else torch.cuda.get_device_name(device)


@contextmanager
def seeded(setting: str, seed: int) -> Iterator[None]:
    """Seeds the generators that the run draws from, and puts them back afterwards."""
    device = _found(setting)
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


def move(learner: Learner, setting: str) -> None:
    """Puts a learner on the run's device. It is made on the CPU, so it starts alike anywhere."""
    device = _found(setting)
    if device.type == "cpu":
        if any(map(limit_of, tables(learner.model).values())):
            raise InvalidValueError(
                "the `storage` settings have a device tier, but the run is on the CPU; add "
                "--device cuda, or remove the tier"
            )
        return
    learner.model.to(device)
    dense = learner.optimizers[-1]
    dense.load_state_dict(dense.state_dict())  # Takes its state to where the weights are.
    learner.random = RandomState(device)


class RandomState(state.RandomState):
    """With the GPU's generator. Checkpoints match it by name, so a run may change its device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"cuda": torch.cuda.get_rng_state(self._device)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], self._device)


def platform_of(config: ResolvedConfig) -> dict[str, str]:
    return {
        "longtail": longtail.__version__,
        "torch": str(torch.__version__),
        "device": name(config.train.device),
        "threads": str(torch.get_num_threads()),
        "ranks": str(launched_ranks()),
        "instruction set": _core.current_isa(),
    }
