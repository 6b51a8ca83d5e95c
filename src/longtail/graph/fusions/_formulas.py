"""ATen's elementwise operators, written in the few operations that a chain in the core has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from longtail._core import dense
from longtail.graph.nodes import aten

Op = dense.Op


@dataclass(frozen=True, eq=False)
class Term:
    """An operation on terms, nodes and numbers."""

    op: dense.Op
    sources: tuple[Any, ...]


def _operation(op: dense.Op) -> Callable[..., Term]:
    return lambda *sources: Term(op, sources)


add, sub, mul, div = map(_operation, (Op.ADD, Op.SUB, Op.MUL, Op.DIV))
less, at_most, equal = map(_operation, (Op.LESS, Op.LESS_EQUAL, Op.EQUAL))
copy, sqrt, where = map(_operation, (Op.COPY, Op.SQRT, Op.WHERE))


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else mul(x, alpha)


def _cast(x: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    return where(x, 1, 0) if dtype == torch.bool else x


def _for_all(formula: Callable[..., Any], *operators: Any) -> dict[Any, Callable[..., Any]]:
    return dict.fromkeys(operators, formula)


# Right for any result, of float32 or of bool. A formula gives None for arguments beyond it.
LOGIC: dict[Any, Callable[..., Any]] = {
    **_for_all(less, aten.lt.Tensor, aten.lt.Scalar),
    **_for_all(at_most, aten.le.Tensor, aten.le.Scalar),
    **_for_all(lambda x, y: less(y, x), aten.gt.Tensor, aten.gt.Scalar),
    **_for_all(lambda x, y: at_most(y, x), aten.ge.Tensor, aten.ge.Scalar),
    **_for_all(equal, aten.eq.Tensor, aten.eq.Scalar),
    **_for_all(lambda x, y: sub(1, equal(x, y)), aten.ne.Tensor, aten.ne.Scalar),
    **_for_all(lambda x: equal(x, 0), aten.logical_not.default, aten.bitwise_not.default),
    **_for_all(where, aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther),
    **_for_all(_cast, aten._to_copy.default, aten.clone.default),
}
# Right for a result of float32.
ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **_for_all(lambda x, y, alpha=1: add(x, _scaled(y, alpha)), aten.add.Tensor, aten.add.Scalar),
    **_for_all(lambda x, y, alpha=1: sub(x, _scaled(y, alpha)), aten.sub.Tensor, aten.sub.Scalar),
    **_for_all(mul, aten.mul.Tensor, aten.mul.Scalar),
    **_for_all(div, aten.div.Tensor, aten.div.Scalar),
    aten.rsub.Scalar: lambda x, y, alpha=1: sub(y, _scaled(x, alpha)),
    aten.neg.default: lambda x: mul(x, -1),
    aten.sqrt.default: sqrt,
    aten.rsqrt.default: lambda x: div(1, sqrt(x)),
    aten.pow.Tensor_Scalar: lambda x, power: {1: x, 2: mul(x, x)}.get(power),
    aten.masked_fill.Scalar: lambda x, mask, fill: where(mask, fill, x),
    aten.relu.default: _operation(Op.RELU),
    aten.threshold_backward.default: lambda grad, x, limit: where(at_most(x, limit), 0, grad),
    aten.sigmoid.default: _operation(Op.SIGMOID),
    aten.sigmoid_backward.default: lambda grad, y: mul(mul(grad, sub(1, y)), y),
    aten.tanh_backward.default: lambda grad, y: mul(grad, sub(1, mul(y, y))),
    aten._prelu_kernel.default: lambda x, slope: where(less(0, x), x, mul(x, slope)),
    aten.leaky_relu.default: lambda x, slope=0.01: where(less(0, x), x, mul(x, slope)),
    aten.leaky_relu_backward.default: lambda grad, x, slope, _: where(
        less(0, x), grad, mul(grad, slope)
    ),
}
