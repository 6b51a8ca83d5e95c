"""Training on a GPU. A run's files have one form wherever it trained, so any machine reads them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from longtail.device import limit_of, require
from longtail.errors import InvalidValueError
from longtail.table.discovery import tables
from longtail.training import state
from longtail.training.learner import Learner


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
