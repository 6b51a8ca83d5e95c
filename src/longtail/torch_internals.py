"""Every use of torch's private modules, so that a new release of torch is checked in one place.

The functions import what belongs to TorchDynamo when they are called, since that takes seconds.
"""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch._C._dynamo import eval_frame
from torch._higher_order_ops.scan import scan
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree as pytree

__all__ = ["HigherOrderOperator", "OpOverload", "pytree", "scan"]

foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
is_jit_tracing = torch._C._is_tracing
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
storage_use_count = torch._C._storage_Use_Count
to_dlpack: Callable[[torch.Tensor], Any] = torch._C._to_dlpack

FUNCTIONAL_MODULE = "torch._C._nn"  # The `__module__` of torch.nn.functional's built-in functions.

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    """Does what `torch.compiler.disable` does, but imports nothing and adds nothing to a call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return function


class Optimizer(torch.optim.Optimizer):
    """torch's base class, less the decorators that import TorchDynamo at a method's first call."""

    if not TYPE_CHECKING:
        add_param_group = never_compiled(inspect.unwrap(torch.optim.Optimizer.add_param_group))
        state_dict = never_compiled(inspect.unwrap(torch.optim.Optimizer.state_dict))
        load_state_dict = never_compiled(inspect.unwrap(torch.optim.Optimizer.load_state_dict))


def without_dynamo(kind: type[torch.optim.Optimizer]) -> Callable[..., torch.optim.Optimizer]:
    """Makes one of torch's optimizers an `Optimizer`, whose `step` calls no hooks either."""
    step: Any = torch.no_grad()(inspect.unwrap(kind.step))
    step.hooked = True
    # Checkpoints know an optimizer by its package and its name.
    return type(kind.__name__, (kind, Optimizer), {"step": step, "__module__": kind.__module__})


def backward(output: torch.Tensor, grad: torch.Tensor) -> None:
    """Does what `output.backward(grad)` does, less a check of shapes that imports SymPy."""
    torch.autograd.graph._engine_run_backward(
        (output,), (grad,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def is_exporting() -> bool:
    """Whether `torch.export` is at work. torch 2.11's own says so under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def advance_twister(draw: Callable[[NDArray[np.uint32], int], int]) -> None:
    """Lets `draw` move the CPU's generator on, given its state and how many words of it are used.

    `draw` returns the new count. The state's layout is that which checkpoints hold.
    """
    state = torch.get_rng_state()
    fields = state.numpy()[: 8 * 627].view(np.uint32)  # The seed, left, seeded, next, the words.
    words = fields[6::2].copy()
    used = draw(words, 625 - int(fields[2]))
    fields[2], fields[4], fields[6::2] = 625 - used, used, words
    torch.set_rng_state(state)


def storage_id(tensor: torch.Tensor) -> int:
    """Identify a tensor's storage, even a fake one. `storage_use_count` takes the result."""
    return int(tensor.untyped_storage()._cdata)


def current_cuda_stream(device: torch.device) -> int:
    """Return the current stream's handle, without making a Python object for the stream."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def forward_metadata() -> Any:
    """Return AOTAutograd's record of the forward graph that is being compiled."""
    return torch._guards.TracingContext.get().fw_metadata


def aot_autograd(**options: Any) -> Callable[..., Callable[..., Any]]:
    """Make a torch.compile backend that derives a graph's backward, and compiles both."""
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(keep_inference_input_mutations=True, **options)


def default_partition(joint: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
    """Split a joint graph into a forward and a backward that recomputes nothing."""
    from torch._functorch.partitioners import default_partition

    return default_partition(joint, inputs, **options)


def size_as_python(expression: Any) -> str:
    """Write a symbolic size as Python source."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


def dynamo() -> Any:
    """Return TorchDynamo, for its `config`, its `mark_dynamic` and its `exc.RestartAnalysis`."""
    import torch._dynamo

    return torch._dynamo


def capture_errors() -> tuple[type[Exception], ...]:
    """Return the errors that mean that TorchDynamo could not capture a call."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
    from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

    return TorchDynamoException, FailOnRecompileLimitHit, ConstraintViolationError
