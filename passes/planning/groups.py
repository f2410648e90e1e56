"""Nodes that run as one kernel, before they have buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import networkx as nx

from staticgraph.ir.program import sources
from staticgraph.ir.tensor import Kind, Tensor


@dataclass(eq=False)
class Group:
    """See ``Kernel`` for ``anchor``, ``body``, ``loads`` and ``row_axis``. Dicts stand for ordered sets."""

    position: int  # Where its first result stands in the graph.
    shape: tuple[int, ...]
    anchor: Tensor | None = None
    body: dict[Tensor, None] = field(default_factory=dict)
    loads: dict[Tensor, None] = field(default_factory=dict)
    outputs: tuple[Tensor, ...] = ()
    row_axis: int | None = None
    awaited: int = 0  # Heavy results that stay in memory only until this group has run.
    renews: tuple[Tensor, ...] = ()  # Bases whose earlier buffer was given up, so that this starts a new one.

    def __lt__(self, other: Group) -> bool:
        return self.position < other.position

    def operands(self) -> Iterator[tuple[Tensor, bool]]:
        """Each node that is read from memory, and whether only at the element that is being written."""
        for node in (*self.loads, *([] if self.anchor is None else [self.anchor])):
            yield from ((x, False) for x in node.inputs if x not in self.loads)
        for node in self.body:
            if node.op.kind is Kind.GATHER:
                yield from ((x, False) for x in node.inputs)
            else:
                yield from ((x, True) for x in node.inputs if x not in self.body and x is not self.anchor)

    @cached_property
    def needs(self) -> list[Tensor]:
        """The stored values that it reads. For finished groups only."""
        return list(dict.fromkeys(value for x, _ in self.operands() for value in sources(x)))

    @cached_property
    def precedes_updates(self) -> bool:
        return self.may_refuse or (self.anchor is not None and self.anchor.op.precedes_updates)

    @property
    def may_refuse(self) -> bool:
        """Whether it can stop the call, so that no state may be written before it."""
        return any(node.op.may_refuse for node in (*self.body, *([] if self.anchor is None else [self.anchor])))

    def computing(self, outputs: Sequence[Tensor]) -> Group:
        """The part of this group that gives ``outputs``, with operands first."""
        needed = set(outputs)
        body = []
        for node in sorted(self.body, key=lambda node: -node.id):
            if node in needed:
                body.append(node)
                needed.update(() if node.op.kind is Kind.GATHER else node.inputs)
        anchored = self.anchor in needed
        loads = dict.fromkeys(sorted(self.loads, key=lambda node: node.id) if anchored else ())
        anchor = self.anchor if anchored else None
        return Group(
            self.position, self.shape, anchor, dict.fromkeys(reversed(body)), loads, tuple(outputs), self.row_axis
        )


def dependencies(groups: Sequence[Group]) -> nx.DiGraph[Group]:
    """An edge from each group to those that read its outputs."""
    producer = {value: group for group in groups for value in group.outputs}
    digraph: nx.DiGraph[Group] = nx.DiGraph()
    digraph.add_nodes_from(groups)
    digraph.add_edges_from((producer[value], group) for group in groups for value in group.needs if value in producer)
    return digraph
