"""The part of a step that stands still."""

from __future__ import annotations

from staticgraph.ir.graph import StepGraph
from staticgraph.ir.tensor import Kind, Tensor


def steady_nodes(graph: StepGraph) -> set[Tensor]:
    """Those that have the same value at each call, until someone else changes the state."""
    moving = [node for node in graph.nodes if node.op.varies or node in graph.updates or node.op.kind is Kind.HOST]
    return set(graph.nodes) - graph.descendants(moving)
