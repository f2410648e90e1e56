"""Finding the large values around a softmax, which need never exist whole: logits, or the scores of attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from staticgraph.ir.dtypes import is_float
from staticgraph.ir.extents import surely_divides, typical
from staticgraph.ir.graph import Graph
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.broadcast import Sum
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.leaves import Iota
from staticgraph.ops.shaping import Reshape
from staticgraph.passes.links import links_of


class SubAxis(NamedTuple):
    """An axis, or a part of one that a reshape has merged with others: it runs ``before`` times through ``extent``."""

    axis: int
    before: int
    extent: int

    def outer(self, x: Tensor) -> int:
        return math.prod(x.dims[: self.axis]) * self.before


SubAxes = tuple[SubAxis | None, ...]


def _reshaped(sub_axis: SubAxis, old: Tensor, new: Tensor) -> SubAxis | None:
    outer, earlier = sub_axis.outer(old), 1
    for axis, size in enumerate(new.dims):
        if surely_divides(earlier, outer) and surely_divides(outer * sub_axis.extent, earlier * size):
            return SubAxis(axis, outer // earlier, sub_axis.extent)
        earlier *= size
    return None


def behind(node: Tensor, sub_axis: SubAxis) -> SubAxes | None:
    """Where each operand has that sub-axis of the result. None if the node cannot be computed a part at a time."""
    if isinstance(node.op, Iota):
        return None if is_float(node.dtype) else ()
    if isinstance(node.op, Reshape):
        return None if (own := _reshaped(sub_axis, node, node.inputs[0])) is None else (own,)
    axes = links_of(node).get(sub_axis.axis) if node.inputs else None
    return None if axes is None else tuple(None if axis is None else sub_axis._replace(axis=axis) for axis in axes)


def ahead(user: Tensor, x: Tensor, sub_axis: SubAxis) -> SubAxis | None:
    """Where the result has that sub-axis of an operand."""
    if isinstance(user.op, Reshape):
        return _reshaped(sub_axis, x, user)
    place = user.inputs.index(x)
    return next(
        (sub_axis._replace(axis=axis) for axis, old in links_of(user).items() if old[place] == sub_axis.axis), None
    )


def summed(user: Tensor, x: Tensor, sub_axis: SubAxis) -> SubAxes | None:
    """The sub-axes of the operands, if the user adds up over that sub-axis of one."""
    op = user.op
    if isinstance(op, Sum):
        return (sub_axis,)
    if not isinstance(op, Einsum):
        return None
    label = (op.a, op.b)[user.inputs.index(x)][sub_axis.axis]
    return tuple(sub_axis._replace(axis=labels.index(label)) for labels in (op.a, op.b))


@dataclass
class Region:
    """The ``wide`` nodes exist only a block of rows at a time, unless they are also sinks."""

    wide: set[Tensor] = field(default_factory=set)
    products: list[Tensor] = field(default_factory=list)  # They make wide values out of narrow ones.
    sinks: dict[Tensor, None] = field(default_factory=dict)  # They make narrow ones out of wide ones.
    rows: dict[Tensor, SubAxis] = field(default_factory=dict)  # A sink without one adds up over the rows.
    operand_rows: dict[Tensor, SubAxes] = field(default_factory=dict)

    @property
    def uses(self) -> Iterator[tuple[Tensor, SubAxis | None]]:
        return (use for node, own in self.operand_rows.items() for use in zip(node.inputs, own, strict=True))

    @property
    def is_consistent(self) -> bool:
        """Whether every use of a wide node cuts it the same way."""
        return all(self.rows.get(x) == sub_axis for x, sub_axis in self.uses if x in self.wide)


class _Search:
    """Goes back from a wide node to the products, and from those on to all their users."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.region = graph, Region()
        self.columns: dict[Tensor, SubAxis] = {}
        self.unseen: list[Tensor] = []  # Whose operands are still to be looked at,
        self.unfollowed: list[Tensor] = []  # and whose users.
        self.followed: set[Tensor] = set()

    def add(self, node: Tensor, row: SubAxis, column: SubAxis) -> bool:
        """False if it was reached before with other sub-axes, as in ``x + x.T``."""
        if node in self.region.wide:
            return (self.region.rows[node], self.columns[node]) == (row, column)
        operand_rows = behind(node, row)
        if operand_rows is not None and behind(node, column) is not None and node.op.kind is not Kind.REDUCE:
            self.region.wide.add(node)
            self.region.rows[node], self.region.operand_rows[node], self.columns[node] = row, operand_rows, column
            self.unseen.append(node)
        return True

    def follow(self, node: Tensor) -> None:
        if node not in self.followed:
            self.followed.add(node)
            self.unfollowed.append(node)

    def look_back(self, node: Tensor) -> bool:
        sub_axes = zip(node.inputs, self.region.operand_rows[node], behind(node, self.columns[node]) or (), strict=True)
        wide = [(x, row, column) for x, row, column in sub_axes if row is not None and column is not None]
        if isinstance(node.op, Einsum) and not wide:
            self.region.products.append(node)
            self.follow(node)
        return all(self.add(*operand) for operand in wide)

    def look_ahead(self, x: Tensor, user: Tensor) -> bool:
        region = self.region
        row, column = (ahead(user, x, sub_axis) for sub_axis in (region.rows[x], self.columns[x]))
        if row is not None and column is not None and user.op.kind is not Kind.REDUCE:
            self.follow(user)
            return self.add(user, row, column) and user in region.wide
        operand_rows = summed(user, x, region.rows[x]) if row is None else behind(user, row)
        if operand_rows is None or (typical(user.count) * 2 > typical(x.count) and not isinstance(user.op, Einsum)):
            return False
        region.sinks[user] = None
        region.rows.update({} if row is None else {user: row})
        return region.operand_rows.setdefault(user, operand_rows) == operand_rows

    def run(self, start: Tensor, row: SubAxis, column: SubAxis) -> Region | None:
        self.add(start, row, column)
        while self.unseen or self.unfollowed:
            if self.unseen:
                if not self.look_back(self.unseen.pop()):
                    return None
            elif self.graph.is_output(x := self.unfollowed.pop()) or not all(
                self.look_ahead(x, user) for user in self.graph.users(x)
            ):
                return None
        region = self.region
        return region if region.is_consistent and region.products and region.wide.isdisjoint(region.sinks) else None


def _product_behind(x: Tensor, column: SubAxis) -> tuple[Tensor, SubAxis] | None:
    pending, seen = [(x, column)], {x}
    while pending:
        node, column = pending.pop()
        if isinstance(node.op, Einsum):
            return node, column
        for operand, sub_axis in zip(node.inputs, behind(node, column) or (), strict=False):
            if sub_axis is not None and typical(operand.count) >= typical(x.count) and operand not in seen:
                seen.add(operand)
                pending.append((operand, sub_axis))
    return None


def regions_around(graph: Graph, scores: Tensor, axis: int) -> Iterator[Region]:
    """One for each way to cut the values around a softmax of ``scores`` into rows."""
    column = SubAxis(axis, 1, scores.dims[axis])
    if (product := _product_behind(scores, column)) is None:
        return
    for start, own in ((scores, column), product):  # A reshape between them may merge axes, or split one.
        for row, size in enumerate(start.dims):
            if row != own.axis and size != 1 and (region := _Search(graph).run(start, SubAxis(row, 1, size), own)):
                yield region
