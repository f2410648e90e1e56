"""Widening an operand after its views, so that a heavy operator can do it while it reads.

A view needs its operand in memory. So ``cast(w).T`` stores a wide copy of ``w``, and ``cast(w.T)`` stores nothing.

The scale and the zero point of ``(cast(w) - zero) * scale`` move with the cast. A float32 copy is still made of a
weight that is divided by its scale, and of one whose groups have a scale each and are then reshaped into rows.
"""

from __future__ import annotations

import functools

from staticgraph.ir.graph import StepGraph, moved
from staticgraph.ir.target import Target
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.widening import is_widened, views_first, widens


def widen_last(graph: StepGraph, target: Target) -> StepGraph:
    if not any(map(widens, graph.nodes)):
        return graph
    reordered = functools.cache(views_first)  # Operators that shared a view still do.

    def rule(node: Tensor) -> Tensor:
        if node.op.kind is not Kind.HEAVY:
            return node
        operands = (
            reordered(x) if is_widened(x) and target.fuses_load(node, index) else x
            for index, x in enumerate(node.inputs)
        )
        return moved(node, tuple(operands))

    return graph.rewrite(rule)
