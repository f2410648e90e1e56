"""Updating only the rows of a table that a step has looked up.

The gradient of a table is zero in all other rows. Where an update provably leaves such rows as they are, it is
computed on the rows that are used, and put in place. An id that repeats gets the same new row each time.
"""

from __future__ import annotations

import functools
import itertools

from staticgraph.ir.dtypes import INT64, is_float
from staticgraph.ir.extents import typical
from staticgraph.ir.graph import StepGraph, moved
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.broadcast import Broadcast, Reduction, Sum
from staticgraph.ops.cast import Cast, cast
from staticgraph.ops.elementwise import apply, is_function, where
from staticgraph.ops.indexing import FirstEqual, Put, ScatterAdd, Take
from staticgraph.ops.leaves import Iota
from staticgraph.ops.shaping import Reshape, reshape
from staticgraph.ops.slicing import Concat, narrow
from staticgraph.passes.links import links_of, with_length
from staticgraph.passes.rewrites.simplify import splat

LEAST_COUNT = 1 << 14  # Of a table. A smaller one is rewritten whole in no time.
LEAST_ROWS_PER_ID = 4

Scatters = tuple[Tensor, ...]


def _pays(scatters: Scatters) -> bool:
    entries = sum(typical(scatter.inputs[1].count) for scatter in scatters)
    return typical(scatters[0].count) >= LEAST_COUNT and entries * LEAST_ROWS_PER_ID <= typical(scatters[0].dims[0])


def _by_rows(node: Tensor) -> tuple[int | None, ...] | None:
    """0 for each operand whose rows are the node's, and None for one that all rows share."""
    light = node.op.kind in (Kind.MAP, Kind.REDUCE) or isinstance(node.op, Broadcast | Reshape)
    axes = links_of(node).get(0) if light else None
    return None if axes is None or any(axes) else axes


def _is_one_number(x: Tensor) -> bool:
    return isinstance(x.op, Broadcast) and x.inputs[0].count == 1


def _stays_zero(node: Tensor, zero: list[bool]) -> bool:
    """Whether a row is zero, where it is in those operands."""
    axes = _by_rows(node)
    if axes is None or None in itertools.compress(axes, zero):
        return False
    if isinstance(node.op, Cast | Broadcast | Reshape | Reduction) or is_function(node, "negative", "absolute"):
        return True
    if is_function(node, "add", "subtract", "not_equal"):
        return all(is_zero or splat(x) == 0 for x, is_zero in zip(node.inputs, zero, strict=True))
    if is_function(node, "multiply"):
        return all(is_zero or _is_one_number(x) for x, is_zero in zip(node.inputs, zero, strict=True))
    return is_function(node, "divide") and zero[0] and _is_one_number(node.inputs[1])


class _Rows:
    """Values at the rows that some scatters name, one for each of their ids."""

    def __init__(self, scatters: Scatters) -> None:
        indices = [scatter.inputs[1] for scatter in scatters]
        self.ids = Concat(0)(*(cast(reshape(index, (index.count,)), INT64) for index in indices))
        self.firsts = FirstEqual()(self.ids)
        self.known: dict[Tensor, Tensor] = {}
        starts = itertools.accumulate([0, *(index.count for index in indices)])
        for scatter, index, start in zip(scatters, indices, starts, strict=False):
            places = reshape(narrow(self.firsts, 0, start, index.count), index.shape)
            self.known[scatter] = Take()(ScatterAdd(self.ids.count)(scatter.inputs[0], places), self.firsts)

    def of(self, value: Tensor) -> Tensor:
        found: dict[Tensor, tuple[int | None, ...] | None] = {}
        pending = [value]
        while pending:
            if (node := pending.pop()) not in found and node not in self.known:
                found[node] = _by_rows(node)
                pending += [x for x, axis in zip(node.inputs, found[node] or (), strict=False) if axis is not None]
        for node in sorted(found, key=lambda node: node.id):
            if (axes := found[node]) is None:
                self.known[node] = Take()(node, self.ids)
            else:
                operands = (x if axis is None else self.known[x] for x, axis in zip(node.inputs, axes, strict=True))
                self.known[node] = with_length(node, 0, self.ids.count)(*operands)
        return self.known[value]

    def once_each(self, value: Tensor) -> Tensor:
        is_first = apply("equal", self.firsts, Iota(self.ids.shape, INT64)())
        return where(reshape(is_first, (self.ids.count, *(1,) * (value.ndim - 1))), self.of(value), 0)


def update_rows(graph: StepGraph) -> StepGraph:
    """The same graph if no table is worth it."""
    if not any(isinstance(node.op, ScatterAdd) and _pays((node,)) for node in graph.nodes):
        return graph
    sparse: dict[Tensor, Scatters] = {}  # Zero outside the rows of those scatters.
    rows_of = functools.cache(_Rows)
    state_of = {value: state for state, value in graph.updates.items()}

    def changed_rows(value: Tensor, state: Tensor) -> Scatters | None:
        if isinstance(value.op, Cast):  # float16 is updated in float32.
            (value,) = value.inputs
        if is_function(value, "add", "subtract", "where"):
            old, change = value.inputs[::-2] if is_function(value, "where") else value.inputs
            old, change = (change, old) if is_function(value, "add") and old in sparse else (old, change)
            widened = isinstance(old.op, Cast) and old.dtype.itemsize > state.dtype.itemsize and is_float(old.dtype)
            if (old.inputs[0] if widened else old) is state:
                return sparse.get(change)
        return None

    def build(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        node, zero = moved(old, inputs), [x in sparse for x in inputs]
        if isinstance(node.op, ScatterAdd):
            sparse[node] = (node,)
        elif any(zero) and _stays_zero(node, zero):
            sparse[node] = tuple(dict.fromkeys(scatter for x in inputs for scatter in sparse.get(x, ())))
        elif any(zero) and isinstance(node.op, Sum) and _pays(sparse[inputs[0]]):  # As for the norm of a gradient.
            return node.op(rows_of(sparse[inputs[0]]).once_each(inputs[0]))
        if old in state_of and (scatters := changed_rows(node, state_of[old])) and _pays(scatters):
            return Put(0)(state_of[old], rows_of(scatters).ids, rows_of(scatters).of(node))
        return node

    return graph.rebuild(build)
