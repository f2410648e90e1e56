"""Operators that, in some shapes, run faster as generated reductions or in several passes."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, cast

from staticgraph.ir.dtypes import INT32
from staticgraph.ir.extents import surely_at_most, typical, typical_shape
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, sum_over
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.leaves import Iota
from staticgraph.ops.patches import Unfold
from staticgraph.ops.pooling import MaxPooling, PoolChoice
from staticgraph.ops.reductions import Max, first_maximum
from staticgraph.ops.shaping import Ints, reshape, resized, transpose

LEAST_WIDTH = 16  # Of a window whose rows fill vectors better than the positions do.
PASS_TAPS = 3  # One more pass over memory costs as much as so many taps.
ONE_TAP: dict[str, Any] = {"kernel": 1, "stride": 1, "pad": 0, "pad_end": 0, "dilate": 1}
SHORT_SUMS = range(5, 64)  # Along memory, many of these are slow: each ends by folding the lanes of its vectors.


def wide_pooling(node: Tensor) -> Tensor:
    """The maximum of a wide window that meets no padding, or its place."""
    op = node.op
    if not isinstance(op, MaxPooling | PoolChoice) or typical(op.window.kernel[-1]) < LEAST_WIDTH:
        return node
    window = op.window
    if any(axis.pad or not surely_at_most(axis.reach, axis.size) for axis in window.axes):
        return node
    if window.stride[-1] == 1 and typical(window.out[-1]) >= LEAST_WIDTH:
        return node
    taps, axes = Unfold(window)(node.inputs[0]), tuple(range(2, 2 + window.ndim))
    if isinstance(op, MaxPooling):
        return reshape(Max(axes)(taps), node.shape)
    offsets = Iota(window.kernel + (1,) * window.ndim, INT32)()
    return reshape(first_maximum(taps, axes, offsets), node.shape)


def pooling_by_axes(node: Tensor) -> Tensor:
    """The maximum of windows that overlap much, along one axis after another."""
    if not isinstance(node.op, MaxPooling):
        return node
    window, ndim = node.op.window, node.op.window.ndim
    size, out, kernel = map(typical_shape, (window.size, window.out, window.kernel))
    passes = (math.prod(out[: k + 1] + size[k + 1 :]) * (kernel[k] + PASS_TAPS) for k in range(ndim))
    if sum(passes) >= math.prod(out + kernel):
        return node
    (x,) = node.inputs
    for k in range(ndim):
        own: dict[str, Any] = {
            name: resized((other,) * ndim, k, getattr(window, name)[k]) for name, other in ONE_TAP.items()
        }
        x = MaxPooling(replace(window, size=x.shape[2:], out=resized(x.shape[2:], k, window.out[k]), **own))(x)
    return x


def product_with_a_vector(node: Tensor) -> Tensor:
    """Where one operand has no axis of its own, no element of the other is used twice, so tiles would gain nothing."""
    op, (a, b) = cast(Einsum, node.op), node.inputs
    sizes = dict(zip(op.a + op.b, a.dims + b.dims, strict=True))
    roles = op.roles
    rows, depth, columns = (math.prod(map(sizes.__getitem__, own)) for own in roles[1:])
    if rows != 1 and columns != 1:
        return node
    matrix = op.a if columns == 1 else op.b
    if typical(rows * columns) >= SHORT_SUMS.stop and typical(depth) in SHORT_SUMS and matrix[-1] in roles.depth:
        return node
    labels = op.out + roles.depth

    def spread(x: Tensor, own: Ints) -> Tensor:
        ordered = transpose(x, [own.index(label) for label in labels if label in own])
        aligned = reshape(ordered, tuple(sizes[label] if label in own else 1 for label in labels))
        return broadcast(aligned, tuple(sizes[label] for label in labels))

    return reshape(sum_over(spread(a, op.a) * spread(b, op.b), range(len(op.out), len(labels))), node.shape)
