"""Where each value would lie in memory. Views cost nothing, and a copy is added only where one cannot serve."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from staticgraph.ir.graph import Graph, moved
from staticgraph.ir.origin import inheriting
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.cast import Copy
from staticgraph.ops.convolution import Convolution, Deconvolution
from staticgraph.ops.indexing import Take
from staticgraph.ops.patches import Fold
from staticgraph.ops.shaping import Concat, Ints, Reshape, View

UNCOMPUTED = (Kind.LEAF, Kind.VIEW, Kind.CONCAT)
MOST_PARTS = 16  # Each reader of a concatenation waits for each part. With more of both, one copy stands between.


class Place(NamedTuple):
    """Strides and an offset, in elements, into the dense memory of ``base``. An axis of length 1 has stride 0."""

    base: Tensor
    strides: Ints
    offset: int = 0


Places = dict[Tensor, Place]


def dense(shape: Ints, order: Sequence[int] | None = None) -> Ints:
    """The strides of a dense array whose axes lie in ``order``, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step if shape[axis] != 1 else 0
        step *= shape[axis]
    return tuple(strides)


def is_wide(node: Tensor, places: Places) -> bool:
    """Whether it is more than a smaller value repeated."""
    return places[node].strides.count(0) <= node.shape.count(1)


def _viewed(node: Tensor, op: View, source: Place) -> Place | None:
    moved_by = op.restride(node.inputs[0].dims, source.strides)
    if moved_by is None:
        return None
    strides = tuple(stride if size != 1 else 0 for size, stride in zip(node.shape, moved_by[0], strict=True))
    return Place(source.base, strides, source.offset + moved_by[1])


def _order(node: Tensor, places: Places, target: Target) -> Sequence[int] | None:
    """Most operators follow their operands, so channels stay last from one convolution to the next."""
    op = node.op
    if isinstance(op, Convolution | Deconvolution) and target.channels_last:
        return (0, *range(2, node.ndim), 1)
    if op.kind in (Kind.LEAF, Kind.HEAVY, Kind.HOST) or isinstance(op, Copy | Take):
        return None
    if isinstance(op, Fold):
        return (0, *range(2, node.ndim), 1) if op.lead == 2 and target.channels_last and node.dims[1] >= 4 else None
    for x in node.inputs:
        if x.ndim == node.ndim and is_wide(x, places):
            strides = places[x].strides
            long_axes = [axis for axis in range(x.ndim) if x.shape[axis] != 1]
            order = sorted(long_axes, key=lambda axis: -abs(strides[axis]))
            if order != long_axes:
                return [axis for axis in range(x.ndim) if axis not in long_axes] + order
    return None


def assign_layouts(graph: Graph, results: int, target: Target) -> tuple[Graph, Places]:
    """The first ``results`` outputs go to the caller; the others are next values of state.

    All end up dense and row-major, and each next value is a computed node of its own.
    """
    next_values = set(graph.outputs[results:])
    returned = set(graph.outputs)
    reshaped: set[Tensor] = set()  # Their strides must stay as they are, or some reshape would need a copy.
    readers: Counter[Tensor] = Counter()  # Also those that read through views.
    for node in reversed(graph.nodes):
        for x in node.inputs:
            readers[x] += max(1, readers[node]) if node.op.kind is Kind.VIEW else 1
        if node.op.kind is Kind.VIEW and (isinstance(node.op, Reshape) or node in reshaped or node in returned):
            reshaped.add(node.inputs[0])
    places: Places = {}
    rigid: set[Tensor] = set()
    claimed: set[Tensor] = set()
    parts: dict[Tensor, Place] = {}  # Values that are written straight into a concatenation.

    def copied(x: Tensor) -> Tensor:
        copy = Copy()(x)
        places[copy] = Place(copy, dense(copy.dims))
        return copy

    def join(op: Concat, old: Tensor, operands: tuple[Tensor, ...]) -> Tensor:
        strides = dense(old.dims, _order(moved(old, operands), places, target))
        chosen: list[tuple[Tensor, Tensor, Ints]] = []
        for x in operands:
            slot = tuple(stride if size != 1 else 0 for size, stride in zip(x.shape, strides, strict=True))
            inner = x.inputs[0] if isinstance(x.op, Reshape) and places[x].strides == slot else x
            fits = places[x].strides == slot or x not in rigid
            if inner.op.kind in UNCOMPUTED or inner in claimed or not fits:
                x = inner = copied(x)
            claimed.add(inner)
            chosen.append((x, inner, slot if inner is x else places[inner].strides))
        node = op(*(x for x, _, _ in chosen))
        places[node], start = Place(node, strides), 0
        for x, inner, slot in chosen:
            parts[inner] = Place(node, slot, start * strides[op.axis])
            start += x.dims[op.axis]
        return copied(node) if min(len(operands), readers[old]) > MOST_PARTS else node

    def place(old: Tensor, operands: tuple[Tensor, ...]) -> Tensor:
        op = old.op
        if isinstance(op, Copy) and places[operands[0]].strides == dense(old.dims) and old not in returned:
            rigid.add(places[operands[0]].base)
            return operands[0]
        node = join(op, old, operands) if isinstance(op, Concat) else moved(old, operands)
        if isinstance(op, View):
            view = _viewed(node, op, places[operands[0]])
            if view is None:
                node = op(copied(operands[0]))
                view = _viewed(node, op, places[node.inputs[0]])
            assert view is not None
            places[node] = view
        elif not isinstance(op, Concat):
            free = old not in next_values or op.kind is Kind.HEAVY
            places[node] = Place(node, dense(node.dims, _order(node, places, target) if free else None))
        if old in reshaped or old in returned:
            rigid.add(node)
        if old in next_values:
            claimed.add(node)
        return node

    placed = graph.rebuild(place)
    outputs = _own_outputs(placed.outputs, results, places, parts.keys())
    for node in outputs:
        places.setdefault(node, Place(node, dense(node.dims)))
    final = Graph(outputs)
    for node in final.nodes:
        if isinstance(node.op, View):
            view = _viewed(node, node.op, places[node.inputs[0]])
            assert view is not None
            places[node] = view
        elif node in parts:
            places[node] = parts[node]
    return final, places


def _own_outputs(outputs: Sequence[Tensor], results: int, places: Places, parts: Collection[Tensor]) -> list[Tensor]:
    owned: list[Tensor] = []
    taken: set[Tensor] = set()
    for index, node in enumerate(outputs):
        usable = places[node].strides == dense(node.dims) and places[node].base.op.kind is not Kind.LEAF
        if index >= results:
            usable = usable and node.op.kind not in UNCOMPUTED and node not in taken and node not in parts
            taken.add(node)
        with inheriting(node.origin):
            owned.append(node if usable or 0 in node.shape else Copy()(node))
    return owned
