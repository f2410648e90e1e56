"""Taking work on weights that stand still out of the call."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from staticgraph.ir.graph import Graph
from staticgraph.ir.program import sources
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.leaves import Input
from staticgraph.passes.groups import Group
from staticgraph.passes.layout import Places

MOST_GROWTH = 16  # A result that is much larger than its operands is not worth keeping between calls.
SMALL_BYTES = 1 << 16


def steady_nodes(graph: Graph, updated: Collection[Tensor]) -> set[Tensor]:
    """Those that have the same value at each call, until someone else changes the state."""
    steady: set[Tensor] = set()
    for node in graph.nodes:
        moves = isinstance(node.op, Input) or node in updated or node.op.kind is Kind.HOST
        if not moves and steady.issuperset(node.inputs):
            steady.add(node)
    return steady


def hoist(
    groups: Sequence[Group], places: Places, outputs: Sequence[Tensor], updated: Collection[Tensor]
) -> tuple[list[Group], list[Group]]:
    """Split groups, producers first, into the setup and the step."""
    returned = {value for output in outputs for value in sources(output)}
    ready: set[Tensor] = set()
    setup, step = [], []

    def steady(value: Tensor) -> bool:
        return value in ready or (
            value.op.kind is Kind.LEAF and not isinstance(value.op, Input) and value not in updated
        )

    for group in groups:
        own = all(places[value].base is value and value not in returned for value in group.outputs)
        allowance = SMALL_BYTES + MOST_GROWTH * sum(value.nbytes for value in group.needs)
        small = sum(value.nbytes for value in group.outputs) <= allowance
        if own and small and not group.may_refuse and all(map(steady, group.needs)):
            setup.append(group)
            ready.update(group.outputs)
        else:
            step.append(group)
    return setup, step
