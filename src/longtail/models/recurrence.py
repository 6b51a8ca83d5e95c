"""A GRU over padded histories, whose update gate can be scaled at each step."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from longtail.torch_internals import is_exporting, never_compiled, scan


class GRU(nn.Module):
    """u = sigmoid(W_u x + U_u h + b_u), and r likewise; c = tanh(W_c x + r * U_c h + b_c).

    h' = (1 - a u) h + a u c, from h = 0. With a = 1 it is a plain GRU, and with attention for a
    it is DIEN's AUGRU.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(width, 3 * width)
        self.from_state = nn.Linear(width, 3 * width, bias=False)

    def forward(self, x: Tensor, a: Tensor, real: Tensor) -> Tensor:
        """Maps (B, L, E) inputs and (B, L) scales to (B, L, E) states, zero where not `real`."""
        if is_exporting():
            return self._scanned(x, a) * real.unsqueeze(2)
        states: Tensor = self._packed(x, a, real)
        return states

    @never_compiled
    def _packed(self, x: Tensor, a: Tensor, real: Tensor) -> Tensor:
        """Runs the GRU without the padding. Longest rows go first, so live ones form a slice."""
        order = real.sum(1).argsort(descending=True, stable=True)
        going = real[order].T
        step, rank = going.nonzero().T
        places, counts = order[rank] * real.shape[1] + step, going.sum(1).tolist()
        projected = self.from_input(x.flatten(0, 1).index_select(0, places)).float()
        scales = a.reshape(-1, 1).index_select(0, places)
        states = [projected.new_zeros(counts[0], x.shape[2])]
        for now, scale in zip(
            torch.split(projected, counts), torch.split(scales, counts), strict=True
        ):
            states.append(_step(states[-1][: len(now)], now, scale, self.from_state.weight))
        padded: Tensor = projected.new_zeros(real.numel(), x.shape[2])
        return padded.index_copy(0, places, torch.cat(states[1:])).view(x.shape)

    def _scanned(self, x: Tensor, a: Tensor) -> Tensor:
        """Runs the GRU's loop as one operator, so that an exported graph serves any length."""
        weight = self.from_state.weight.detach()

        def step(state: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            state = _step(state, *now, weight)
            return state, state.clone()

        steps = self.from_input(x).detach().transpose(0, 1), a.detach().T.unsqueeze(2)
        states: Tensor = scan(step, x.new_zeros(x.shape[0], x.shape[2]), steps)[1]
        return states.transpose(0, 1)


def _step(h: Tensor, projected: Tensor, a: Tensor, weight: Tensor) -> Tensor:
    (xu, xr, xc), (hu, hr, hc) = projected.chunk(3, dim=1), linear(h, weight).chunk(3, dim=1)
    candidate = (xc + (xr + hr).sigmoid() * hc).tanh()
    return h + a * (xu + hu).sigmoid() * (candidate - h)
