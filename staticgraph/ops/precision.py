"""Which products may round their operands to bfloat16."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from staticgraph.ir.dtypes import BFLOAT16, FLOAT32
from staticgraph.ir.graph import AnyGraph, moved
from staticgraph.ir.origin import current_origin, inheriting
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.cast import Cast, Copy, cast
from staticgraph.ops.convolution import ConvolutionPass
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.loop import Loop, with_bodies

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# These use products only as a means, on values that need all their digits.
EXACT = frozenset(
    "fft ifft det inv cholesky decorrelated_batch_normalization spatial_transformer_grid roi_average_pooling_2d "
    "roi_average_align_2d roi_max_align_2d".split()
)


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


def may_round(node: Tensor) -> bool:
    return node.dtype == FLOAT32 and node.origin.composite not in EXACT


def is_rounded(x: Tensor) -> bool:
    """Whether it holds only values of bfloat16."""
    while x.op.kind is Kind.VIEW or isinstance(x.op, Copy) or (isinstance(x.op, Cast) and x.dtype == FLOAT32):
        (x,) = x.inputs
    return x.dtype == BFLOAT16


def round_operands(graph: AnyGraph) -> AnyGraph:
    """What ``precision="bfloat16"`` means, for a backend without kernels for it."""

    def rule(node: Tensor) -> Tensor:
        if isinstance(node.op, Loop):
            return with_bodies(node, round_operands)(*node.inputs)
        if not is_product(node) or not may_round(node):
            return node
        return moved(node, tuple(x if is_rounded(x) else cast(cast(x, BFLOAT16), FLOAT32) for x in node.inputs))

    return graph.rewrite(rule)
