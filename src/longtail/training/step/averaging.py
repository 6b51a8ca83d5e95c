"""A moving average of a network's weights, so that no one batch decides the model."""

from typing import Any

import torch

from longtail.torch_internals import foreach_copy_, foreach_lerp_

_LEAST_SHARE, _PARTS = 0.03, 9  # It spans about a ninth of the steps, and at most 33.


class Average:
    """Follows the weights and running statistics from one `settle` to the next, if it `is_on`."""

    def __init__(self, net: torch.nn.Module, is_on: bool) -> None:
        self._net, self.is_on, self._steps = net, is_on, 0
        self._own: list[torch.Tensor] = []
        self._means: list[torch.Tensor] = []

    def add(self) -> None:
        """Takes in the network as it is after a step."""
        self._steps += 1
        if self._steps == 1:
            self._follow(None)
        elif self._own:
            foreach_lerp_(
                self._means, self._own, max(_PARTS / (self._steps + _PARTS), _LEAST_SHARE)
            )

    def settle(self) -> None:
        """Makes the average the network's own, and starts anew."""
        if self._steps and self._own:
            foreach_copy_(self._own, self._means)
        self._steps, self._means = 0, []

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "means": self._means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        self._follow(state["means"])

    def _follow(self, means: list[torch.Tensor] | None) -> None:
        tensors = (*self._net.parameters(), *self._net.buffers())
        self._own = [one.detach() for one in tensors if self.is_on and one.is_floating_point()]
        pairs = zip(self._own, means or self._own, strict=True)
        self._means = [mean.to(one.device, copy=True) for one, mean in pairs]
