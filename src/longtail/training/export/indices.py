"""Makes a traced network refuse the indices that torch refuses.

ONNX counts a negative index from the end, and gives zeros for a class that `one_hot` lacks.
"""

import torch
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
