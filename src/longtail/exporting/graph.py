"""A dense module as an ONNX graph that is traced once, and then given any weights."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence

import onnx
import torch
from onnx import numpy_helper
from onnxscript import ir, optimizer
from torch import Tensor, nn

from longtail.errors import InvalidValueError
from longtail.exporting.rewrites import flatten_sums, fold_batch_norms, guard_indices
from longtail.table.discovery import dense_only

_OPSET = 18
_IR_VERSION = 10
_LARGEST = 2**31 - (1 << 20)  # Of a protobuf message.


class UntraceableError(InvalidValueError):
    """The module cannot be traced as one graph for inputs of every size."""


class Graph:
    """A dense module, traced as an ONNX graph whose weights are left open.

    Until `bind`, weights are inputs, so that no optimization can fold them in or rename them.

    Args:
        module: In evaluation mode, on the CPU. It takes `example`'s values and gives a tuple.
        stretching: The inputs whose second axis varies, as the first does for all.

    Attributes:
        inputs: Those of the example's that it reads.
    """

    def __init__(
        self,
        module: nn.Module,
        example: Mapping[str, Tensor],
        outputs: Sequence[str],
        stretching: Sequence[str] = (),
    ) -> None:
        weights = weights_of(module)
        if sum(weight.nbytes for weight in weights.values()) > _LARGEST:
            raise InvalidValueError(
                "the dense weights pass 2 GiB, the most that an ONNX file holds; "
                "keep large embeddings in an lt.Table"
            )
        with _quiet():
            model = _trace(module, example, outputs, stretching)
            for name in [name for name in model.graph.initializers if name in weights]:
                value = model.graph.initializers.pop(name)
                value.const_value = None
                model.graph.inputs.append(value)
            optimizer.optimize(model)
            fold_batch_norms(model.graph)
            flatten_sums(model.graph)
        graph = model.graph
        for value in [one for one in graph.inputs if not (one.uses() or one.is_graph_output())]:
            graph.inputs.remove(value)
        for node in graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with the paths of this machine.
        self._model: onnx.ModelProto = ir.to_proto(model)
        self._model.ir_version = _IR_VERSION
        del self._model.graph.metadata_props[:], self._model.graph.value_info[:]
        names = [value.name for value in self._model.graph.input]
        self.inputs = [name for name in names if name in example]
        self._weights = [name for name in names if name not in example]
        del self._model.graph.input[len(self.inputs) :]

    def bind(self, module: nn.Module) -> bytes:
        """Makes an ONNX file with the present weights of the traced module, or of a copy."""
        weights, model = weights_of(module), onnx.ModelProto()
        model.CopyFrom(self._model)
        model.graph.initializer.extend(
            numpy_helper.from_array(weights[name].numpy(force=True), name) for name in self._weights
        )
        return model.SerializeToString()


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    named = (module.named_parameters, module.named_buffers)
    return {name: tensor for each in named for name, tensor in each(remove_duplicate=False)}


def _trace(
    module: nn.Module,
    example: Mapping[str, Tensor],
    outputs: Sequence[str],
    stretching: Sequence[str],
) -> ir.Model:
    free = torch.export.Dim.DYNAMIC
    shapes = tuple({0: free, 1: free} if name in stretching else {0: free} for name in example)
    token = dense_only.set(True)
    try:
        program = torch.export.export(
            module, (tuple(example.values()),), dynamic_shapes=(shapes,), strict=False
        )
        guard_indices(program)
        exported = torch.onnx.export(
            program,
            input_names=list(example),
            output_names=list(outputs),
            opset_version=_OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    except InvalidValueError:
        raise
    except Exception as error:  # Tracing raises whatever the model's code does.
        raise UntraceableError(f"the dense network cannot be traced: {_reason(error)}") from error
    finally:
        dense_only.reset(token)
    assert exported
    return exported.model


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if "specialized it" in str(error):
        return (
            "it fixes the number of rows or the length of a sequence. Write x.shape[0] for len(x), "
            "and neither loop nor branch over such a size"
        )
    return (
        "it must not branch on values, nor use an operator that ONNX lacks. "
        f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences the exporter, which warns of its internals and prints half a graph on failing."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
