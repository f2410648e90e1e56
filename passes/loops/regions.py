"""Finding the large values around a softmax, which need never exist whole: logits, or the scores of attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from staticgraph.ir.dtypes import is_float
from staticgraph.ir.graph import Graph
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.broadcast import Sum
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.leaves import Iota
from staticgraph.ops.shaping import Reshape
from staticgraph.passes.links import links_of


class Digit(NamedTuple):
    """An axis, or a part of one that a reshape has merged with others: it runs ``before`` times through ``extent``."""

    axis: int
    before: int
    extent: int

    def outer(self, x: Tensor) -> int:
        return math.prod(x.dims[: self.axis]) * self.before


Digits = tuple[Digit | None, ...]


def _reshaped(digit: Digit, old: Tensor, new: Tensor) -> Digit | None:
    outer, earlier = digit.outer(old), 1
    for axis, size in enumerate(new.dims):
        if outer % earlier == 0 and earlier * size % (outer * digit.extent) == 0:
            return Digit(axis, outer // earlier, digit.extent)
        earlier *= size
    return None


def behind(node: Tensor, digit: Digit) -> Digits | None:
    """Where each operand has that digit of the result. None if the node cannot be computed a part at a time."""
    if isinstance(node.op, Iota):
        return None if is_float(node.dtype) else ()
    if isinstance(node.op, Reshape):
        return None if (own := _reshaped(digit, node, node.inputs[0])) is None else (own,)
    axes = links_of(node).get(digit.axis) if node.inputs else None
    return None if axes is None else tuple(None if axis is None else digit._replace(axis=axis) for axis in axes)


def ahead(user: Tensor, x: Tensor, digit: Digit) -> Digit | None:
    """Where the result has that digit of an operand."""
    if isinstance(user.op, Reshape):
        return _reshaped(digit, x, user)
    place = user.inputs.index(x)
    return next((digit._replace(axis=axis) for axis, old in links_of(user).items() if old[place] == digit.axis), None)


def summed(user: Tensor, x: Tensor, digit: Digit) -> Digits | None:
    """The digits of the operands, if the user adds up over that digit of one."""
    op = user.op
    if isinstance(op, Sum):
        return (digit,)
    if not isinstance(op, Einsum):
        return None
    label = (op.a, op.b)[user.inputs.index(x)][digit.axis]
    return tuple(digit._replace(axis=labels.index(label)) for labels in (op.a, op.b))


@dataclass
class Region:
    """The ``wide`` nodes exist only a block of rows at a time, unless they are also sinks."""

    wide: set[Tensor] = field(default_factory=set)
    products: list[Tensor] = field(default_factory=list)  # They make wide values out of narrow ones.
    sinks: dict[Tensor, None] = field(default_factory=dict)  # They make narrow ones out of wide ones.
    rows: dict[Tensor, Digit] = field(default_factory=dict)  # A sink without a digit adds up over the rows.
    operand_rows: dict[Tensor, Digits] = field(default_factory=dict)

    @property
    def uses(self) -> Iterator[tuple[Tensor, Digit | None]]:
        return (use for node, own in self.operand_rows.items() for use in zip(node.inputs, own, strict=True))

    @property
    def is_consistent(self) -> bool:
        """Whether every use of a wide node cuts it the same way."""
        return all(self.rows.get(x) == digit for x, digit in self.uses if x in self.wide)


class _Search:
    """Goes back from a wide node to the products, and from those on to all their users."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.region = graph, Region()
        self.columns: dict[Tensor, Digit] = {}
        self.unseen: list[Tensor] = []  # Whose operands are still to be looked at,
        self.unfollowed: list[Tensor] = []  # and whose users.
        self.followed: set[Tensor] = set()

    def add(self, node: Tensor, row: Digit, column: Digit) -> bool:
        """False if it was reached before with other digits, as in ``x + x.T``."""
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
        digits = zip(node.inputs, self.region.operand_rows[node], behind(node, self.columns[node]) or (), strict=True)
        wide = [(x, row, column) for x, row, column in digits if row is not None and column is not None]
        if isinstance(node.op, Einsum) and not wide:
            self.region.products.append(node)
            self.follow(node)
        return all(self.add(*operand) for operand in wide)

    def look_ahead(self, x: Tensor, user: Tensor) -> bool:
        region = self.region
        row, column = (ahead(user, x, digit) for digit in (region.rows[x], self.columns[x]))
        if row is not None and column is not None and user.op.kind is not Kind.REDUCE:
            self.follow(user)
            return self.add(user, row, column) and user in region.wide
        operand_rows = summed(user, x, region.rows[x]) if row is None else behind(user, row)
        if operand_rows is None or (user.count * 2 > x.count and not isinstance(user.op, Einsum)):
            return False
        region.sinks[user] = None
        region.rows.update({} if row is None else {user: row})
        return region.operand_rows.setdefault(user, operand_rows) == operand_rows

    def run(self, start: Tensor, row: Digit, column: Digit) -> Region | None:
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


def _product_behind(x: Tensor, column: Digit) -> tuple[Tensor, Digit] | None:
    pending, seen = [(x, column)], {x}
    while pending:
        node, column = pending.pop()
        if isinstance(node.op, Einsum):
            return node, column
        for operand, digit in zip(node.inputs, behind(node, column) or (), strict=False):
            if digit is not None and operand.count >= x.count and operand not in seen:
                seen.add(operand)
                pending.append((operand, digit))
    return None


def regions_around(graph: Graph, scores: Tensor, axis: int) -> Iterator[Region]:
    """One for each way to cut the values around a softmax of ``scores`` into rows."""
    column = Digit(axis, 1, scores.dims[axis])
    if (product := _product_behind(scores, column)) is None:
        return
    for start, own in ((scores, column), product):  # A reshape between them may merge axes, or split one.
        for row, size in enumerate(start.dims):
            if row != own.axis and size > 1 and (region := _Search(graph).run(start, Digit(row, 1, size), own)):
                yield region
