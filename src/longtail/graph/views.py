"""Views that change nothing. Autograd leaves many, and they hide operations from each other."""

from typing import Any

from torch.fx import Graph, Node

from longtail.graph.nodes import aten, calls, layout_of, replace, value

_RESHAPES = [aten.view.default, aten._unsafe_view.default, aten.expand.default]
_RESHAPES += [aten.unsqueeze.default, aten.squeeze.dim, aten.t.default]


def drop_idle_views(graph: Graph) -> None:
    """Never makes an input an output, or two outputs one: torch has noted which are which."""
    (output,) = graph.find_nodes(op="output")
    for node in list(graph.nodes):
        source = _same_as(node)
        if source is None:
            continue
        if output not in node.users or not (source.op == "placeholder" or output in source.users):
            replace(node, source, *(x for x in node.all_input_nodes[:1] if x is not source))


def _same_as(node: Any) -> Node | None:
    if calls(node, aten.alias.default, aten.detach.default):
        return node.args[0]  # type: ignore[no-any-return]
    source = node
    for _ in range(2):
        if not calls(source, *_RESHAPES):
            return None
        source = source.args[0]
        if layout_of(value(source)) == layout_of(value(node)):
            return source  # type: ignore[no-any-return]
    return None
