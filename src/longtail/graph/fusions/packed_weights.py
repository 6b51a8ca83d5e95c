"""For inference, a product's weights are packed once, and again only when their values change."""

from torch.fx import Graph

from longtail._core import dense
from longtail.graph.fusions.linear import Product


def rewrite(graph: Graph) -> int:
    products = [
        node.target
        for node in graph.nodes
        if isinstance(node.target, Product) and node.args[1].op == "placeholder"
    ]
    for product in products:
        product.packing = dense.Packing()
    return len(products)
