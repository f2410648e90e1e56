"""An order for the groups that keeps live memory low, and lets state be updated in place.

It is list scheduling. Of the groups whose operands are ready, one that frees as much memory as it takes goes first, and
otherwise the one that was written earliest. An update is parked until the old value's other readers and all checks have
run, so that it can write over the state.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence

import networkx as nx

from staticgraph.ir.extents import typical
from staticgraph.ir.graph import StepGraph
from staticgraph.ir.program import sources
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.leaves import Input
from staticgraph.passes.planning.groups import Group, dependencies
from staticgraph.passes.planning.layout import Places, in_state

FIRST = -1  # The urgency of what updates wait for. It runs as soon as it can, whatever memory it takes.
TINY_BYTES = 1 << 12


def _urgencies(groups: Sequence[Group], digraph: nx.DiGraph[Group]) -> dict[Group, float]:
    """The order in which the graph was written, mended so that nothing runs long before its first use."""
    after_heavy = set().union(*nx.bfs_layers(digraph, [group for group in groups if group.anchor is not None]))
    fed = [group for group in groups if any(value.op.varies for value in group.needs)]
    fixed = set(groups).difference(*nx.bfs_layers(digraph, fed))  # They follow from state and constants alone.
    urgency: dict[Group, float] = {}
    for group in reversed(groups):
        first_use = min((urgency[user] for user in digraph.successors(group)), default=group.position)
        urgency[group] = first_use if group in fixed else min(first_use, group.position)
        tiny = sum(typical(value.nbytes) for value in group.outputs) <= TINY_BYTES
        if group not in after_heavy and (group.may_refuse or (group in fixed and tiny)):
            urgency[group] = FIRST  # Checks of the inputs, and factors such as Adam's bias correction.
    return urgency


class _Scheduler:
    def __init__(self, groups: Sequence[Group], graph: StepGraph, places: Places) -> None:
        self.places, self.digraph = places, dependencies(groups)
        self.urgency = _urgencies(groups, self.digraph)
        self.variable_of = in_state(graph)
        for group in groups:  # An update frees its gradient, and best reads it while it is still in cache.
            if all(value in self.variable_of for value in group.outputs):
                self.urgency[group] = min(self.urgency[group], 0)
        self.kept = {places[value].base for output in graph.results for value in sources(output)}
        self.bases = {group: list(dict.fromkeys(places[value].base for value in group.needs)) for group in groups}
        self.readers: dict[Tensor, dict[Group, None]] = defaultdict(dict)  # Those still to run.
        for group in groups:
            for base in self.bases[group]:
                self.readers[base][group] = None
        self.missing = dict(self.digraph.in_degree)
        self.checks = {group: None for group in groups if group.precedes_updates}
        self.allocated: set[Tensor] = set()
        self.queue: list[tuple[bool, float, Group]] = []
        self.parked: dict[Group, None] = {}
        self.order: dict[Group, None] = {}

    def offer(self, group: Group) -> None:
        """Whatever frees at least as much as it takes goes ahead of the written order."""
        if self.missing[group] or group in self.order:
            return
        written = {self.places[value].base for value in group.outputs if value not in self.variable_of}
        last = [base for base in self.bases[group] if len(self.readers[base]) == 1 and base not in self.kept]
        freed = sum(
            typical(base.nbytes) for base in last if base.op.kind is not Kind.LEAF or isinstance(base.op, Input)
        )
        grows = sum(typical(base.nbytes) for base in written - self.allocated) > freed and self.urgency[group] != FIRST
        heapq.heappush(self.queue, (grows, self.urgency[group], group))

    def blocker(self, group: Group) -> Group | None:
        """Something that must run before this group can write its state in place."""
        for value in group.outputs:
            if value in self.variable_of:
                for waiting in (self.checks, self.readers[self.variable_of[value]]):
                    if other := next((other for other in waiting if other is not group), None):
                        return other
        return None

    def emit(self, group: Group) -> None:
        self.order[group] = None
        self.parked.pop(group, None)
        self.allocated.update(self.places[value].base for value in group.outputs)
        self.checks.pop(group, None)
        for base in self.bases[group]:
            del self.readers[base][group]
            if len(self.readers[base]) == 1:
                self.offer(next(iter(self.readers[base])))
        for user in self.digraph.successors(group):
            self.missing[user] -= 1
            self.offer(user)

    def run(self) -> list[Group]:
        for group in self.digraph:
            self.offer(group)
        woken_by: dict[Group, list[Group]] = defaultdict(list)
        while self.queue or self.parked:
            stuck = not self.queue  # As when two states trade values. Bufferizing then stages the write.
            group = next(iter(self.parked)) if stuck else heapq.heappop(self.queue)[-1]
            if group in self.order:
                continue
            blocker = None if stuck else self.blocker(group)
            if blocker is not None and not self.digraph.out_degree[group]:
                self.parked[group] = None
                woken_by[blocker].append(group)
                continue
            if blocker is not None and not self.missing[blocker] and self.blocker(blocker) is None:
                self.offer(group)
                group = blocker
            self.emit(group)
            for woken in woken_by.pop(group, ()):
                self.offer(woken)
        return list(self.order)


def schedule(groups: Sequence[Group], graph: StepGraph, places: Places) -> list[Group]:
    """``groups`` come with producers first."""
    return _Scheduler(groups, graph, places).run()
