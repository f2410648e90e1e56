"""The invariants of a step: the part that is the same in every call."""

from __future__ import annotations

from staticgraph.ir.graph import StepGraph
from staticgraph.ir.tensor import Kind, Tensor


def invariant_nodes(graph: StepGraph) -> set[Tensor]:
    """Those that have the same value at each call, until someone else changes the state."""
    moving = [node for node in graph.nodes if node.op.varies or node in graph.updates or node.op.kind is Kind.HOST]
    return set(graph.nodes) - graph.descendants(moving)
