"""The axes along which an operator works row by row, so that it can run on some of the rows alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeAlias

from staticgraph.ir.table import Table
from staticgraph.ir.tensor import Op, Tensor
from staticgraph.ops.broadcast import Broadcast, Reduction, Sum
from staticgraph.ops.cast import Cast, Copy
from staticgraph.ops.einsum import Einsum, WeightedSum
from staticgraph.ops.elementwise import Elementwise
from staticgraph.ops.formulas import Polynomial
from staticgraph.ops.indexing import CheckIndex, Take
from staticgraph.ops.loop import Port
from staticgraph.ops.reductions import Max, Min
from staticgraph.ops.shaping import Reshape, Transpose, resized
from staticgraph.ops.slicing import Concat, Pad, Slice

# For each axis of the result along which the operator works row by row, that axis in each operand, or None.
Links: TypeAlias = dict[int, tuple[int | None, ...]]


def _same(node: Tensor, axes: Iterable[int]) -> Links:
    return {axis: tuple(axis if x.ndim == node.ndim else None for x in node.inputs) for axis in axes}


def _every_axis(node: Tensor, op: Op) -> Links:
    return _same(node, range(node.ndim))


def _reduction(node: Tensor, op: Reduction) -> Links:
    return _same(node, (axis for axis in range(node.ndim) if axis not in op.axes))


def _uncut(node: Tensor, op: Slice | Pad) -> Links:
    sizes = zip(node.shape, node.inputs[0].shape, op.steps, strict=True)
    return _same(node, (axis for axis, (new, old, step) in enumerate(sizes) if new == old and step == 1))


def _broadcast(node: Tensor, op: Broadcast) -> Links:
    (x,), links = node.inputs, Links()
    for axis in range(node.ndim):
        own = axis - node.ndim + x.ndim
        links[axis] = (own if own >= 0 and x.shape[own] != 1 else None,)
    return links


def _reshape(node: Tensor, op: Reshape) -> Links:
    old, new = (
        {(math.prod(x.dims[:axis]), size): axis for axis, size in enumerate(x.dims)} for x in (*node.inputs, node)
    )
    return {axis: (old[place],) for place, axis in new.items() if place in old}


def _einsum(node: Tensor, op: Einsum) -> Links:
    return {
        axis: tuple(own.index(label) if label in own else None for own in (op.a, op.b))
        for axis, label in enumerate(op.out)
    }


# An operator without a row here is never cut.
_LINKS = Table[Callable[[Tensor, Any], Links]](
    "cutting into rows",
    {
        **dict.fromkeys((Elementwise, Polynomial, Cast, Copy, CheckIndex), _every_axis),
        **dict.fromkeys((Sum, Max, Min), _reduction),
        Slice: _uncut,
        Pad: _uncut,
        Broadcast: _broadcast,
        Reshape: _reshape,
        Einsum: _einsum,
        WeightedSum: _einsum,
        Transpose: lambda node, op: {axis: (old,) for axis, old in enumerate(op.axes)},
        Concat: lambda node, op: _same(node, (axis for axis in range(node.ndim) if axis != op.axis)),
        Take: lambda node, op: {axis: (None, axis) for axis in range(node.inputs[1].ndim)},
        Port: lambda node, op: {0: ()} if node.ndim else {},
    },
)


def links_of(node: Tensor) -> Links:
    return _LINKS[node.op](node, node.op) if node.op in _LINKS else {}


def with_length(node: Tensor, axis: int, length: int) -> Op:
    """The operator of ``node``, for operands that have that length along a linked axis."""
    op = node.op
    if isinstance(op, Broadcast | Reshape | Slice | Pad | Port):
        return replace(op, shape=resized(node.shape, axis, length))
    return op
