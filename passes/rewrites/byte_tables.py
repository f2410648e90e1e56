"""Elementwise functions from one byte to another, as tables of 256 entries.

A quantized file writes an activation such as SiLU as twenty operators between two tensors of bytes, and quantizes again
after each reshape. The first becomes a lookup, and the second nothing. The operators' references fill the tables, so no
value changes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from staticgraph.ir.dtypes import UINT8, Array
from staticgraph.ir.graph import AnyGraph
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.cast import Cast, cast
from staticgraph.ops.elementwise import Elementwise
from staticgraph.ops.indexing import Take
from staticgraph.ops.leaves import constant
from staticgraph.ops.quantized import BYTES
from staticgraph.ops.widening import views_first
from staticgraph.passes.rewrites.simplify import splat

DEAR_COST, LOOKUP_COST = 5, 18  # In cheap operators.
PATTERNS = np.arange(256, dtype=UINT8)


class Function(NamedTuple):
    source: Tensor
    table: Array  # By the bits of the source.
    steps: frozenset[Tensor]

    @property
    def cost(self) -> int:
        return sum(1 if step.op.cheap else DEAR_COST for step in self.steps)


def _number(x: Tensor) -> np.generic | None:
    while x.op.kind is Kind.VIEW:
        (x,) = x.inputs
    return splat(x)


class _Tables:
    def __init__(self) -> None:
        self.functions: dict[Tensor, Function | None] = {}
        self.first: dict[tuple[Tensor, str, bytes], Tensor] = {}  # The bytes that each table gives.

    def function(self, node: Tensor) -> Function | None:
        """Operands come first, so this recurses only through the few nodes that ``views_first`` builds."""
        if node not in self.functions:
            own = self._follow(node)
            if own is None and node.dtype in BYTES:
                own = Function(node, PATTERNS.view(node.dtype), frozenset())
            self.functions[node] = own
        return self.functions[node]

    def _follow(self, node: Tensor) -> Function | None:
        if node.op.kind is Kind.VIEW and _number(node) is None:
            viewed = views_first(node)
            return None if viewed.op.kind is Kind.VIEW else self.function(viewed)
        if not isinstance(node.op, Elementwise | Cast):
            return None
        operands = {x: self.function(x) for x in node.inputs if _number(x) is None}
        known = {x: own for x, own in operands.items() if own is not None}
        if len(known) < len(operands) or len(sources := {own.source for own in known.values()}) != 1:
            return None
        with np.errstate(all="ignore"):
            table = node.op.reference(
                *(known[x].table if x in known else np.full(256, _number(x)) for x in node.inputs)
            )
        return Function(sources.pop(), table, frozenset([node]).union(*(own.steps for own in known.values())))

    def replacement(self, node: Tensor) -> Tensor:
        own = self.function(node)
        if own is None or node.dtype not in BYTES or own.source is node:
            return node
        if np.array_equal(own.table, PATTERNS.view(own.source.dtype)):
            return own.source
        key = (own.source, node.dtype.name, own.table.tobytes())
        if key not in self.first:
            is_dear = own.cost >= LOOKUP_COST
            self.first[key] = Take()(constant(own.table), cast(own.source, UINT8)) if is_dear else node
            self.functions[self.first[key]] = own
        return self.first[key]


def tabulate_byte_functions(graph: AnyGraph) -> AnyGraph:
    quantizes = any(isinstance(node.op, Cast) and node.dtype in BYTES for node in graph.nodes)
    return graph.rewrite(_Tables().replacement) if quantizes else graph
