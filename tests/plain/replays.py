"""A CUDA graph's rules, on the CPU, so that `lt.compile`'s use of them is tested with no GPU."""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from longtail.graph.cuda import capture_warnings


class Pretence:
    """Stands in for `longtail.graph.cuda.Cuda`.

    A recording has no effect, and leaves its results as NaN. It knows tensors by address alone, and
    keeps alive only the memory that was allocated while it was made.
    """

    def __init__(self, device):
        self.device = device

    @staticmethod
    def serves(device):
        return True

    def stream(self):
        return 0

    def warm_up(self, run):
        return capture_warnings(run)[0], False

    def record(self, run):
        with torch.random.fork_rng([]), _Tape() as tape:
            results = run()
        for target, old in reversed(tape.overwritten):
            target.copy_(old)
        for memory in tape.pool:
            memory.fill_(255)
        return results, tape.play


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.pool, self.overwritten = [], [], []

    def __torch_dispatch__(self, function, _types, arguments=(), options=None):
        options = options or {}
        if function.is_view or function is torch.ops.aten._unsafe_view.default:
            return function(*arguments, **options)
        given = tree_map_only(torch.Tensor, _by_address, (arguments, options))
        if function._schema.is_mutable:
            self.overwritten.append((given[0][0], arguments[0].clone()))
            self.steps.append((function, *given, []))
            return function(*arguments, **options)
        results = tree_map_only(torch.Tensor, self._pooled, function(*arguments, **options))
        targets = tree_leaves(tree_map_only(torch.Tensor, _by_address, results))
        self.steps.append((function, *given, targets))
        return results

    def _pooled(self, x):
        self.pool.append(torch.empty(x.untyped_storage().nbytes(), dtype=torch.uint8))
        return _laid_over(self.pool[-1].data_ptr(), len(self.pool[-1]), x).copy_(x)

    def play(self):
        for function, arguments, options, targets in self.steps:
            results = tree_leaves(function(*arguments, **options))
            for target, result in zip(targets, results, strict=False):
                if target is not None:
                    target.copy_(result)


def _by_address(x):
    return _laid_over(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes(), x)


def _laid_over(address, size, x):
    if not size:
        return torch.empty_like(x)
    memory = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=x.dtype)
    return x.new_empty(0).set_(memory.untyped_storage(), x.storage_offset(), x.shape, x.stride())
