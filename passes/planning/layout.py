"""Where each value would lie in memory. Views cost nothing, and a copy is added only where one cannot serve.

One walk gives each node a ``Place``. A computed node is dense, in the order of axes that its operator or its operands
prefer. A view has its operand's memory, with other strides. The parts of a concatenation are computed straight into it,
unless a part already has a place that a reader depends on. A first walk backwards finds the strides that would spare a
later reshape its copy.
"""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, cast

from staticgraph.ir.extents import typical, typical_shape
from staticgraph.ir.graph import StepGraph, moved
from staticgraph.ir.origin import inheriting
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Op, Order, Result, Tensor
from staticgraph.ops.cast import Copy
from staticgraph.ops.leaves import State
from staticgraph.ops.shaping import Ints, Reshape, Transpose, View
from staticgraph.ops.slicing import Concat

UNCOMPUTED = (Kind.LEAF, Kind.VIEW, Kind.CONCAT)
MOST_PARTS = 16  # Each reader of a concatenation waits for each part. With more of both, one copy stands between.
LONG_ROW = 16  # It fills vectors as well as the channels do.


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


def _start_of_carry(state: Tensor, value: Tensor) -> Tensor | None:
    """The first value of a carry, if a loop can turn it into the state's next value where it lies."""
    if not isinstance(state.op, State) or not isinstance(value.op, Result):
        return None
    (loop,) = value.inputs
    place = None if loop.op.precedes_updates else loop.op.starts_from(value.op.index)
    return None if place is None else loop.inputs[place]


def in_state(graph: StepGraph) -> dict[Tensor, Tensor]:
    """The values that belong in a state's own memory, each with that state: next values, and what they start from."""
    starts = {_start_of_carry(state, value): state for state, value in graph.updates.items()}
    computed = {
        start: state for start, state in starts.items() if start is not None and start.op.kind not in UNCOMPUTED
    }
    return computed | {value: state for state, value in graph.updates.items()}


def _along(shape: Ints, strides: Ints) -> Ints:
    return tuple(stride if size != 1 else 0 for size, stride in zip(shape, strides, strict=True))


def _viewed(view: Tensor, places: Places) -> Place | None:
    """None where strides cannot express the view."""
    assert isinstance(view.op, View)
    (x,) = view.inputs
    restrided = view.op.restride(x.dims, places[x].strides)
    if restrided is None:
        return None
    strides, offset = restrided
    return Place(places[x].base, _along(view.dims, strides), places[x].offset + offset)


def _strides_behind(view: Tensor, strides: Ints) -> Ints | None:
    """Those that the operand of a reshape or a transposition needs, for the view to have these."""
    (x,) = view.inputs
    if isinstance(view.op, Transpose):
        return tuple(strides[view.op.axes.index(axis)] for axis in range(x.ndim))
    restrided = Reshape(x.shape).restride(view.dims, strides) if isinstance(view.op, Reshape) else None
    return None if restrided is None else restrided[0]


def _order_of_repeats(strides: Ints) -> list[int]:
    """The axes as they lie in memory. One that repeats the elements stays behind the axis before it."""
    keys = list(
        itertools.accumulate(map(abs, typical_shape(strides)), lambda before, own: own or before, initial=sys.maxsize)
    )
    return sorted(range(len(strides)), key=lambda axis: -keys[axis + 1])


def _wishes(graph: StepGraph) -> dict[Tensor, Ints]:
    """The strides with which a value's axes can be merged as it stands, as when heads are joined again."""
    wishes: dict[Tensor, Ints] = {}
    results = set(graph.results)  # They must be dense too.
    for node in reversed(graph.nodes):
        if isinstance(node.op, Reshape | Transpose) and node.count:
            (x,) = node.inputs
            merges = node.ndim - node.shape.count(1) < x.ndim - x.shape.count(1)
            own = wishes.get(node, dense(node.dims) if merges or node in results else None)
            if own is not None:
                wishes[x] = _strides_behind(node, own) or dense(x.dims)
    return wishes


class _Layout:
    """Rebuilds a graph node by node, and gives each new node a place."""

    def __init__(self, graph: StepGraph, target: Target) -> None:
        self.target, self.wishes = target, _wishes(graph)
        self.next_values, self.returned = in_state(graph), set(graph.outputs)
        self.reshaped: set[Tensor] = set()  # With other strides, some reshape of them would need a copy.
        self.readers: Counter[Tensor] = Counter()  # Also those that read through views.
        self.for_heavy: set[Tensor] = set()  # Some heavy operator follows from them.
        for node in reversed(graph.nodes):
            is_view = node.op.kind is Kind.VIEW
            if node.op.kind is Kind.HEAVY or node in self.for_heavy:
                self.for_heavy.update(node.inputs)
            for x in node.inputs:
                self.readers[x] += max(1, self.readers[node]) if is_view else 1
            if is_view and (isinstance(node.op, Reshape) or node in self.reshaped or node in self.returned):
                self.reshaped.add(node.inputs[0])
        # From here on, the nodes are the new ones.
        self.places: Places = {}
        self.rigid: set[Tensor] = set()  # Their strides must stay as they are.
        self.claimed: set[Tensor] = set()  # They are written into state or into a concatenation.
        self.parts: Places = {}  # Where in their concatenation.
        self.private: set[Tensor] = set()  # They have one reader.
        self.for_views: set[Tensor] = set()  # Copies that exist only for a view. Any strides that suit it will do.
        self.copies: dict[Tensor, Tensor] = {}
        self.results: dict[tuple[Op, Tensor], Tensor] = {}

    def strides(self, old: Tensor, node: Tensor) -> Ints:
        is_free = node.op.order(node) is Order.ANY or (
            isinstance(node.op, Concat) and any(map(self.is_free, node.inputs))
        )
        return self.wishes[old] if is_free and old in self.wishes else dense(node.dims, self.order(old, node))

    def is_free(self, x: Tensor) -> bool:
        base = self.places[x].base
        return base.op.order(base) is Order.ANY

    def order(self, old: Tensor, node: Tensor) -> Sequence[int] | None:
        """Most operators follow their operands, so channels stay last from one convolution to the next."""
        wish = node.op.order(node)
        if wish is Order.CHANNELS_LAST and self.target.channels_last:
            has_long_rows = typical(node.dims[-1]) >= LONG_ROW
            is_in_vain = node.op.kind is Kind.GATHER and has_long_rows and old not in self.for_heavy
            if not is_in_vain or self.places[node.inputs[0]].strides[1] == 1:
                return (0, *range(2, node.ndim), 1)
        if wish is not Order.LIKE_OPERANDS:
            return None
        for x in node.inputs:
            if x.ndim == node.ndim and is_wide(x, self.places):
                strides = self.places[x].strides
                long_axes = [axis for axis in range(x.ndim) if x.shape[axis] != 1]
                order = sorted(long_axes, key=lambda axis: -abs(typical(strides[axis])))
                if order != long_axes:
                    return [axis for axis in range(x.ndim) if axis not in long_axes] + order
        return None

    def copied(self, x: Tensor) -> Tensor:
        copy = Copy()(x)
        self.places[copy] = Place(copy, dense(copy.dims))
        return copy

    def is_dense(self, x: Tensor) -> bool:
        return self.places[x].strides == dense(x.dims)

    def made_dense(self, x: Tensor) -> Tensor:
        if self.is_dense(x) or not x.count:
            self.rigid.add(self.places[x].base)
            return x
        if x not in self.copies:
            self.copies[x] = self.copied(x)
        return self.made_dense(self.copies[x])

    def place(self, old: Tensor, operands: tuple[Tensor, ...]) -> Tensor:
        if isinstance(old.op, Copy) and self.is_dense(operands[0]) and old not in self.returned:
            return self.made_dense(operands[0])
        if old.op.reads_dense:
            operands = tuple(map(self.made_dense, operands))
        node = moved(old, operands)
        if old.op.kind is Kind.VIEW:
            node = self.place_view(node)
        elif isinstance(old.op, Concat):
            node = self.place_concatenation(node, old.op.axis, self.strides(old, node))
            if min(len(operands), self.readers[old]) > MOST_PARTS:
                node = self.copied(node)
        else:
            if old.op.kind is Kind.RESULT:  # A kernel writes each of its results once.
                node = self.results.setdefault((old.op, operands[0]), node)
                self.claimed.update([node] * (old.op.order(old) is not Order.ANY))
            like_state = old in self.next_values and old.op.kind is not Kind.HEAVY
            self.places.setdefault(node, Place(node, dense(node.dims) if like_state else self.strides(old, node)))
        if self.readers[old] == 1 and old not in self.returned:
            self.private.add(node)
        if old in self.reshaped or old in self.returned:
            self.rigid.add(node)
        if old in self.next_values:
            self.claimed.add(node)
        return node

    def place_view(self, view: Tensor) -> Tensor:
        if (place := _viewed(view, self.places)) is None:
            (x,) = view.inputs
            copy = self.copied(x)
            self.private.add(copy)
            self.for_views.add(copy)
            own_order = dense(x.dims, _order_of_repeats(self.places[x].strides))
            if (
                self.target.channels_last
                and 0 in self.places[x].strides
                and cast(View, view.op).restride(x.dims, own_order)
            ):
                self.places[copy] = Place(copy, own_order)  # So an upsampled image keeps its channels last.
            return self.place_view(view.op(copy))
        self.places[view] = place
        return view

    def writes_dense(self, node: Tensor) -> bool:
        """A kernel that takes no strides for its operands takes none for its result, unless an epilogue stores it."""
        return node.op.kind is Kind.HEAVY and node.op.reads_dense and self.target.epilogue_columns(node) is None

    def writer_of_part(self, part: Tensor, strides: Ints) -> tuple[Tensor, Ints] | None:
        """The node that can be computed straight into a concatenation, and its strides there."""
        has_strides = self.places[part].strides == strides
        if part in self.rigid and not has_strides:
            return None  # One of its readers needs the strides that it has.
        writer = part
        if isinstance(part.op, Reshape) and has_strides:
            writer, strides = part.inputs[0], self.places[part.inputs[0]].strides
        is_free = self.is_free(part) or self.places[part].base in self.for_views
        while is_free and writer.op.kind is Kind.VIEW and writer.inputs[0] in self.private:
            if (behind := _strides_behind(writer, strides)) is None:
                break
            writer, strides = writer.inputs[0], behind
        if writer.op.kind in UNCOMPUTED:
            return None  # No kernel writes it.
        if self.writes_dense(writer) and strides != dense(writer.dims):
            return None
        if writer in self.claimed:
            return None  # It has its place elsewhere.
        return writer, strides

    def place_concatenation(self, node: Tensor, axis: int, strides: Ints) -> Tensor:
        parts, writers = [], []
        for part in node.inputs:
            writer = self.writer_of_part(part, _along(part.dims, strides))
            if writer is None:
                part = self.copied(part)
                writer = part, _along(part.dims, strides)
            self.claimed.add(writer[0])
            parts.append(part)
            writers.append(writer)
        node, start = node.op(*parts), 0
        self.places[node] = Place(node, strides)
        for part, (computed, own_strides) in zip(parts, writers, strict=True):
            self.parts[computed] = Place(node, own_strides, start * strides[axis])
            start += part.dims[axis]
        return node

    def own_outputs(self, graph: StepGraph) -> StepGraph:
        """Results lie dense in the arena, and each next value is a computed node that serves nothing else."""
        taken: set[Tensor] = set(self.parts)

        def output(node: Tensor, usable: bool) -> Tensor:
            in_arena = self.places[node].base.op.kind is not Kind.LEAF
            with inheriting(node.origin):
                return node if (usable and in_arena and self.is_dense(node)) or 0 in node.shape else self.copied(node)

        results, updates = [output(node, True) for node in graph.results], {}
        for variable, node in graph.updates.items():
            is_written = node.op.kind not in (*UNCOMPUTED, Kind.RESULT) or _start_of_carry(variable, node) is not None
            updates[variable] = output(node, is_written and node not in taken)
            taken.add(node)
        return StepGraph(results, updates)

    def move_parts(self, graph: StepGraph) -> None:
        """Put the parts of concatenations in their places, and their views with them."""
        for node in graph.nodes if self.parts else ():
            if node in self.parts:
                self.places[node] = self.parts[node]
            elif node.op.kind is Kind.VIEW:
                place = _viewed(node, self.places)
                assert place is not None
                self.places[node] = place


def assign_layouts(graph: StepGraph, target: Target) -> tuple[StepGraph, Places]:
    """The graph with the copies that it needs, and the place of each of its nodes."""
    layout = _Layout(graph, target)
    graph = layout.own_outputs(graph.rebuild(layout.place))
    layout.move_parts(graph)
    return graph, layout.places
