"""Which products may round their operands, and how."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from staticgraph.ir.dtypes import BFLOAT16, FLOAT32
from staticgraph.ir.graph import AnyGraph, moved
from staticgraph.ir.origin import current_origin, inheriting
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.cast import Cast, Copy, cast
from staticgraph.ops.convolution import Convolution, ConvolutionPass, FilterGradient
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.loop import Loop, with_bodies
from staticgraph.ops.quantized import as_quantized, rounded_in_runs
from staticgraph.ops.shaping import Ints

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# These use products only as a means, on values that need all their digits.
EXACT = frozenset(
    "fft ifft rfft irfft stft det slogdet inv cholesky solve solve_triangular decorrelated_batch_normalization "
    "spatial_transformer_grid roi_average_pooling_2d roi_average_align_2d roi_max_align_2d".split()
)
# In place of a composite's name: for a product that must not quantize that, and for one that must not round at all.
LOSS_GRADIENT, FIRST_LAYER = "the loss's gradient", "a first layer"


def in_full_precision(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Its nodes and their gradients carry its name."""
    assert function.__name__ in EXACT

    @functools.wraps(function)
    def named(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with inheriting(current_origin()._replace(composite=function.__name__)):
            return function(*args, **kwargs)

    return named


def is_product(node: Tensor) -> bool:
    return isinstance(node.op, Einsum | ConvolutionPass)


def output_axes(product: Tensor, place: int) -> Ints | None:
    """Those of an operand as the weight of a layer. None if it cannot be one."""
    op = product.op
    if isinstance(op, Einsum):
        own, other = (op.b, op.a) if place else (op.a, op.b)
        return None if op.roles.batch else tuple(axis for axis, label in enumerate(own) if label not in other)
    if place == 0 or isinstance(op, FilterGradient):
        return None
    return (0,) if isinstance(op, Convolution) else (1,)


def _summed_axis(product: Tensor, place: int) -> int:
    """The innermost one of an activation."""
    op = product.op
    return (op.b if place else op.a).index(op.roles.depth[-1]) if isinstance(op, Einsum) and op.roles.depth else 1


def int8_weight(product: Tensor) -> int | None:
    """The place of the operand that is one."""
    places = (place for place in (1, 0) if output_axes(product, place) and product.inputs[1 - place].ndim)
    return next((place for place in places if as_quantized(product.inputs[place]) is not None), None)


def may_round(node: Tensor) -> bool:
    return node.dtype == FLOAT32 and node.origin.composite not in EXACT and node.origin.composite != FIRST_LAYER


def may_quantize(node: Tensor) -> bool:
    return may_round(node) and node.origin.composite != LOSS_GRADIENT


def is_rounded(x: Tensor) -> bool:
    """Whether it holds only values of bfloat16."""
    while x.op.kind is Kind.VIEW or isinstance(x.op, Copy) or (isinstance(x.op, Cast) and x.dtype == FLOAT32):
        (x,) = x.inputs
    return x.dtype == BFLOAT16


def round_operands(graph: AnyGraph, precision: str) -> AnyGraph:
    """What a lower precision means, for a backend without kernels for it."""

    def rule(node: Tensor) -> Tensor:
        if isinstance(node.op, Loop):
            return with_bodies(node, lambda body: round_operands(body, precision))(*node.inputs)
        if not is_product(node) or not may_round(node):
            return node
        if precision == "int8" and may_quantize(node) and (weight := int8_weight(node)) is not None:
            operands, x = list(node.inputs), node.inputs[1 - weight]
            if as_quantized(x) is None and x.count and (axis := _summed_axis(node, 1 - weight)) < x.ndim:
                operands[1 - weight] = rounded_in_runs(x, axis)
            return moved(node, tuple(operands))
        return moved(node, tuple(x if is_rounded(x) else cast(cast(x, BFLOAT16), FLOAT32) for x in node.inputs))

    return graph.rewrite(rule)
