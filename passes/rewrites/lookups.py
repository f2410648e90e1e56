"""Products with rows that were looked up in a table, done once for each row of the table instead.

A character model embeds thousands of tokens from a vocabulary of a hundred, and multiplies each by the same weights::

    table[index] @ w               =  (table @ w)[index]
    table[index].T @ g             =  table.T @ scatter_add(g, index)
    scatter_add(g @ w, index)      =  scatter_add(g, index) @ w

This needs at least twice as many ids as rows, and it reorders the sums of the gradients. Rows that are not looked up
take no part, even if they hold NaN.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from staticgraph.ir.extents import typical
from staticgraph.ir.graph import AnyGraph, moved
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.einsum import Einsum, einsum
from staticgraph.ops.elementwise import is_function, where
from staticgraph.ops.indexing import ScatterAdd, Take
from staticgraph.ops.shaping import Ints, Reshape, Transpose, reshape, transpose

LEAST_REPEATS = 2  # Lookups for each row of the table.
LEAST_WIDTH = 32  # Of a row. With fewer, moving the product's result costs as much as computing it.
MOST_DEPTH = 6  # Views and sums that are looked through.
ROW = "row"  # The label of the table's first axis.


class Lookup(NamedTuple):
    """A tensor that is ``table[ids]``, with the axes of the ids at ``axes`` and those of a row in the gaps."""

    table: Tensor
    ids: Tensor
    axes: Ints


def _pays(rows: int, width: int, index: Tensor) -> bool:
    return 0 < typical(rows) * LEAST_REPEATS <= typical(index.count) and typical(width) >= LEAST_WIDTH


def _others(axes: Ints, ndim: int) -> Ints:
    return tuple(axis for axis in range(ndim) if axis not in axes)


def _ranks(values: Ints) -> list[int]:
    return sorted(range(len(values)), key=values.__getitem__)


def _leading(shape: Ints, count: int) -> int | None:
    """How many of the first axes hold ``count`` elements."""
    return next((ndim for ndim in range(1, len(shape) + 1) if math.prod(shape[:ndim]) == count), None)


def _as_lookup(x: Tensor, depth: int = MOST_DEPTH) -> Lookup | None:
    if isinstance(x.op, Take):
        return Lookup(x.inputs[0], x.inputs[1], tuple(range(x.inputs[1].ndim)))
    if not depth or not isinstance(x.op, Transpose | Reshape) or not (inner := _as_lookup(x.inputs[0], depth - 1)):
        return None
    table, index, axes = inner
    if isinstance(x.op, Transpose):
        row = _ranks(tuple(map(x.op.axes.index, _others(axes, x.ndim))))
        return Lookup(transpose(table, [0, *(1 + axis for axis in row)]), index, tuple(map(x.op.axes.index, axes)))
    if sorted(axes) != list(range(len(axes))) or (ndim := _leading(x.dims, index.count)) is None:
        return None
    index = reshape(transpose(index, _ranks(axes)), x.dims[:ndim])
    return Lookup(reshape(table, (table.dims[0], *x.dims[ndim:])), index, tuple(range(ndim)))


def _scatter(x: Tensor, index: Tensor, axes: Ints, rows: int) -> Tensor:
    """The transpose of a Lookup."""
    return ScatterAdd(rows)(transpose(x, axes + _others(axes, x.ndim)), index)


def _only_used(table: Tensor, index: Tensor) -> Tensor:
    """A row that is never looked up must not bring a NaN in, or be given one."""
    uses = ScatterAdd(table.dims[0])(full(index.shape, 1, table.dtype), index)
    return where(reshape(uses > 0, (table.dims[0], *(1,) * (table.ndim - 1))), table, 0)


def _without(labels: Ints, indexed: Ints) -> list[object]:
    return [ROW, *(label for label in labels if label not in indexed)]


def _product_of_table(node: Tensor, op: Einsum) -> Tensor:
    for x, own, other, others in (
        (node.inputs[0], op.a, node.inputs[1], op.b),
        (node.inputs[1], op.b, node.inputs[0], op.a),
    ):
        if not (lookup := _as_lookup(x)):
            continue
        table, index, axes = lookup
        if not _pays(table.dims[0], math.prod(table.dims[1:]), index):
            continue
        indexed = tuple(own[axis] for axis in axes)
        if set(indexed).isdisjoint(others):
            out = _without(op.out, indexed)
            taken = Take()(einsum(table, _without(own, indexed), other, others, out), index)
            return transpose(taken, [[*indexed, *out[1:]].index(label) for label in op.out])
        if set(indexed).isdisjoint(op.out):
            sums = _scatter(other, index, tuple(map(others.index, indexed)), table.dims[0])
            return einsum(_only_used(table, index), _without(own, indexed), sums, _without(others, indexed), op.out)
    return node


def _scattered_early(
    x: Tensor, index: Tensor, axes: Ints, rows: int, shared: set[Tensor], depth: int = MOST_DEPTH
) -> Tensor | None:
    """``_scatter``, done before the products that make ``x``. None if there is none to save."""
    op, rest = x.op, _others(axes, x.ndim)
    if x in shared or not depth:
        return None

    def inner(source: Tensor, index: Tensor, axes: Ints) -> Tensor | None:
        return _scattered_early(source, index, axes, rows, shared, depth - 1)

    if isinstance(op, Einsum):
        indexed = tuple(op.out[axis] for axis in axes)
        for g, own, w, others in ((x.inputs[0], op.a, x.inputs[1], op.b), (x.inputs[1], op.b, x.inputs[0], op.a)):
            if set(indexed).isdisjoint(others):
                sums = _scatter(g, index, tuple(map(own.index, indexed)), rows)
                return _only_used(einsum(sums, _without(own, indexed), w, others, _without(op.out, indexed)), index)
    elif is_function(x, "add"):
        early = [inner(term, index, axes) for term in x.inputs]
        if any(term is not None for term in early):
            a, b = (_scatter(t, index, axes, rows) if e is None else e for t, e in zip(x.inputs, early, strict=True))
            return a + b
    elif isinstance(op, Transpose):
        if (table := inner(x.inputs[0], index, tuple(op.axes[axis] for axis in axes))) is not None:
            row = sorted(op.axes[axis] for axis in rest)
            return transpose(table, [0, *(1 + row.index(op.axes[axis]) for axis in rest)])
    elif isinstance(op, Reshape) and sorted(axes) == list(range(len(axes))):
        (source,) = x.inputs
        if (ndim := _leading(source.dims, index.count)) is not None:
            flat = reshape(transpose(index, _ranks(axes)), source.dims[:ndim])
            if (table := inner(source, flat, tuple(range(ndim)))) is not None:
                return reshape(table, (rows, *x.dims[len(axes) :]))
    return None


def multiply_tables(graph: AnyGraph) -> AnyGraph:
    """The same graph if no lookup is worth it."""
    tables = [
        (node.inputs[0] if isinstance(node.op, Take) else node, node.inputs[1])
        for node in graph.nodes
        if isinstance(node.op, Take | ScatterAdd)
    ]
    if not any(_pays(table.dims[0], math.prod(table.dims[1:]), index) for table, index in tables):
        return graph
    outputs = set(graph.outputs)
    shared: set[Tensor] = set()  # They are computed in full anyway.
    changed = False

    def build(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        nonlocal changed
        result = node = moved(old, inputs)
        if isinstance(node.op, Einsum):
            result = _product_of_table(node, node.op)
        elif isinstance(node.op, ScatterAdd) and _pays(node.dims[0], math.prod(node.dims[1:]), index := inputs[1]):
            early = _scattered_early(inputs[0], index, tuple(range(index.ndim)), node.dims[0], shared)
            result = node if early is None else early
        if old in outputs or len(graph.users(old)) > 1:
            shared.add(result)
        changed |= result is not node
        return result

    rebuilt = graph.rebuild(build)
    return rebuilt if changed else graph
