"""Rewrites a traced graph: folds what ONNX Runtime does not, and refuses bad indices."""

import numpy as np
import torch
from onnxscript import ir
from torch import fx

from longtail.serving.sessions import BAD_INDEX

_aten = torch.ops.aten
# By operator, which argument holds its indices. `x[i]` is left out, since it takes negative ones.
_INDICES = {
    _aten.one_hot: 0,
    _aten.embedding: 1,
    _aten.embedding_bag: 1,
    _aten.gather: 2,
    _aten.index_select: 2,
    _aten.index_add: 2,
    _aten.index_copy: 2,
    _aten.scatter: 2,
    _aten.scatter_add: 2,
    _aten.scatter_reduce: 2,
}


def flatten_sums(graph: ir.Graph) -> None:
    """Sums (B, F, 1), such as first-order weights, as (B, F): that is several times as fast."""
    for total in [node for node in graph if node.op_type == "ReduceSum" and len(node.inputs) == 2]:
        terms, axes = total.inputs
        constant = ir.convenience.get_const_tensor(axes) if axes else None
        narrow = terms and terms.shape is not None and terms.shape[2:] == (1,)
        if (
            narrow
            and constant is not None
            and constant.numpy().tolist() == [1]
            and not total.attributes.get_int("keepdims", 1)
        ):
            tape = ir.tape.Tape()
            flat = tape.op("ReduceSum", [tape.op("Flatten", [terms]), axes], {"keepdims": 1})
            ir.convenience.replace_nodes_and_values(
                graph, total, [total], tape.nodes, total.outputs, [flat]
            )


def fold_batch_norms(graph: ir.Graph) -> None:
    """Folds each batch norm into the linear layer before it.

    Nodes of the graph compute the new weights. So these follow any weights that are bound later,
    and ONNX Runtime works them out once, as it opens the model.
    """
    for norm in [node for node in graph if node.op_type == "BatchNormalization"]:
        fed = norm.inputs[0]
        linear = fed.producer() if fed and len(fed.uses()) == 1 else None
        if (
            fed
            and linear
            and _is_plain(linear, norm)
            and fed.dtype == ir.DataType.FLOAT
            and not fed.is_graph_output()
        ):
            _fold(graph, linear, norm)


def _is_plain(linear: ir.Node, norm: ir.Node) -> bool:
    unscaled = linear.attributes.get_float("beta", 1.0) == 1
    return linear.op_type == "Gemm" and unscaled and not norm.attributes.get_int("training_mode", 0)


def _fold(graph: ir.Graph, linear: ir.Node, norm: ir.Node) -> None:
    """Replaces a linear layer and its batch norm with one linear layer."""
    # (x W + b - mean) f + shift = x (W f) + (b - mean) f + shift, with f = scale / deviation.
    tape = ir.tape.Tape()

    def op(name: str, *inputs: ir.Value | None) -> ir.Value:
        return tape.op(name, inputs)

    def constant(value: np.ndarray) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(value)})

    (x, weight, *rest), (_, scale, shift, mean, variance) = linear.inputs, norm.inputs
    epsilon = constant(np.array(norm.attributes.get_float("epsilon", 1e-5), np.float32))
    factor = op("Div", scale, op("Sqrt", op("Add", variance, epsilon)))
    centred = op("Sub", rest[0], mean) if rest and rest[0] else op("Neg", mean)
    bias = op("Add", op("Mul", centred, factor), shift)
    if linear.attributes.get_int("transB", 0):
        factor = op("Unsqueeze", factor, constant(np.array([1], np.int64)))
    folded = tape.op("Gemm", [x, op("Mul", weight, factor), bias], dict(linear.attributes))
    old = [linear, norm]
    ir.convenience.replace_nodes_and_values(
        graph, norm, old, tape.nodes, norm.outputs[:1], [folded]
    )


def guard_indices(program: torch.export.ExportedProgram) -> None:
    """Swaps each negative index that comes from the inputs for one that is out of any range."""
    graph, inputs = program.graph, program.graph_signature.user_inputs
    from_inputs: set[fx.Node] = set()
    for node in list(graph.nodes):
        operator = getattr(node.target, "overloadpacket", None)
        if operator is not _aten.sym_size and (
            node.name in inputs or from_inputs.intersection(node.all_input_nodes)
        ):
            from_inputs.add(node)
        if operator in _INDICES and (indices := node.args[_INDICES[operator]]) in from_inputs:
            with graph.inserting_before(node):
                negative = graph.call_function(_aten.lt.Scalar, (indices, 0))
                safe = graph.call_function(_aten.masked_fill.Scalar, (indices, negative, BAD_INDEX))
                if operator is _aten.one_hot:
                    classes = graph.call_function(
                        _aten.arange.default, (node.meta["val"].shape[-1],)
                    )
                    safe = graph.call_function(_aten.index.Tensor, (classes, [safe]))
            node.update_arg(_INDICES[operator], safe)
    program.graph_module.recompile()
