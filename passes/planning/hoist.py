"""Taking invariant work, such as the packing of frozen weights, out of the call."""

from __future__ import annotations

from collections.abc import Sequence

import networkx as nx

from staticgraph.ir.graph import StepGraph
from staticgraph.ir.program import sources
from staticgraph.passes.planning.groups import Group, dependencies
from staticgraph.passes.planning.layout import Places

MOST_GROWTH = 16  # A result that is much larger than its operands is not worth keeping between calls.
SMALL_BYTES = 1 << 16


def hoist(groups: Sequence[Group], graph: StepGraph, places: Places) -> tuple[list[Group], list[Group]]:
    """Split groups, producers first, into the setup and the step."""
    returned = {value for output in graph.outputs for value in sources(output)}

    def must_run_in_each_call(group: Group) -> bool:
        if group.may_refuse:
            return True
        if any(value.op.varies or value in graph.updates for value in group.needs):
            return True
        if any(places[value].base is not value or value in returned for value in group.outputs):
            return True  # Its memory is not its own to keep.
        allowance = SMALL_BYTES + MOST_GROWTH * sum(value.nbytes for value in group.needs)
        return sum(value.nbytes for value in group.outputs) > allowance

    in_step = set().union(*nx.bfs_layers(dependencies(groups), list(filter(must_run_in_each_call, groups))))
    return [group for group in groups if group not in in_step], [group for group in groups if group in in_step]
