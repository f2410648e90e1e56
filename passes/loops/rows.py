"""Finding the rows of a batch that never meet in a loop, so that each thread can run all steps on its own rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeAlias

import networkx as nx

from staticgraph.ir.table import Table
from staticgraph.ir.tensor import Op, Tensor
from staticgraph.ops.broadcast import Broadcast, Reduction, Sum
from staticgraph.ops.cast import Cast, Copy
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.elementwise import Elementwise
from staticgraph.ops.indexing import CheckIndex, Take
from staticgraph.ops.loop import Body, Port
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


# An operator without a row keeps its loop in one piece, if the batch reaches it.
LINKS = Table[Callable[[Tensor, Any], Links]](
    "sharing the rows of a loop",
    {
        **dict.fromkeys((Elementwise, Cast, Copy, CheckIndex), _every_axis),
        **dict.fromkeys((Sum, Max, Min), _reduction),
        Slice: _uncut,
        Pad: _uncut,
        Broadcast: _broadcast,
        Reshape: _reshape,
        Einsum: _einsum,
        Transpose: lambda node, op: {axis: (old,) for axis, old in enumerate(op.axes)},
        Concat: lambda node, op: _same(node, (axis for axis in range(node.ndim) if axis != op.axis)),
        Take: lambda node, op: {axis: (None, axis) for axis in range(node.inputs[1].ndim)},
        Port: lambda node, op: {0: ()} if node.ndim else {},
    },
)


def batch_axes(body: Body) -> dict[Tensor, int]:
    """The axis of each node that goes with the first of the largest carry. Empty unless its rows are independent."""
    largest = max(body.carries, key=lambda carry: carry.count, default=None)
    if largest is None or not largest.ndim:
        return {}
    links = {node: LINKS[node.op](node, node.op) if node.op in LINKS else {} for node in body.nodes}
    same: nx.Graph[tuple[Tensor, int]] = nx.Graph()
    for node, own in links.items():
        for axis, others in own.items():
            pairs = zip(node.inputs, others, strict=True)
            same.add_edges_from(((node, axis), (x, other)) for x, other in pairs if other is not None)
    same.add_edges_from(
        ((port, 0), (value, 0)) for port, value in zip(body.carries, body.next_carries, strict=True) if port.ndim
    )
    batch = nx.node_connected_component(same, (largest, 0))
    axes = dict(batch)
    if len(axes) < len(batch) or any(axes.get(value, 0) for value in (*body.next_carries, *body.collected)):
        return {}  # A node has the batch twice, or a result does not have it first.
    for node, own in links.items():
        expected = own.get(axes[node]) if node in axes else (None,) * len(node.inputs)
        if expected != tuple(map(axes.get, node.inputs)):
            return {}
    return axes


def with_rows(body: Body, axes: dict[Tensor, int], rows: int) -> Body:
    def build(node: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        op: Any = node.op
        if node in axes and isinstance(op, Broadcast | Reshape | Slice | Pad | Port):
            op = replace(op, shape=resized(node.shape, axes[node], rows))
        return op(*inputs) if inputs or node in axes else node

    return body.rebuild(build)
