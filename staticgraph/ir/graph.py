"""The nodes behind some outputs, in a stable order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from operator import attrgetter

import networkx as nx

from staticgraph.ir.origin import inherited
from staticgraph.ir.tensor import Tensor


class Graph:
    """Every node that ``outputs`` depend on, operands first."""

    def __init__(self, outputs: Iterable[Tensor]) -> None:
        self.outputs = tuple(outputs)
        seen = set(self.outputs)
        pending = list(seen)
        while pending:
            for operand in pending.pop().inputs:
                if operand not in seen:
                    seen.add(operand)
                    pending.append(operand)
        self.nodes = sorted(seen, key=attrgetter("id"))

    @cached_property
    def digraph(self) -> nx.DiGraph[Tensor]:
        """The networkx view, with an edge from each operand to its user."""
        digraph: nx.DiGraph[Tensor] = nx.DiGraph()
        digraph.add_nodes_from(self.nodes)
        digraph.add_edges_from((operand, node) for node in self.nodes for operand in node.inputs)
        return digraph

    def users(self, node: Tensor) -> list[Tensor]:
        return self._users[node]

    @cached_property
    def _users(self) -> dict[Tensor, list[Tensor]]:
        users: dict[Tensor, list[Tensor]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    def rebuild(self, build: Callable[[Tensor, tuple[Tensor, ...]], Tensor]) -> Graph:
        """Replace each node by ``build(node, its operands' replacements)``. New nodes inherit its origin."""
        replaced: dict[Tensor, Tensor] = {}
        token = inherited.set(None)
        try:
            for node in self.nodes:
                inherited.set(node.origin)
                replaced[node] = build(node, tuple(map(replaced.__getitem__, node.inputs)))
        finally:
            inherited.reset(token)
        return Graph(replaced[output] for output in self.outputs)

    def rewrite(self, rule: Callable[[Tensor], Tensor]) -> Graph:
        """Like ``rebuild``, but hand ``rule`` each node already moved onto its new operands."""
        return self.rebuild(lambda node, inputs: rule(moved(node, inputs)))


def moved(node: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
    """``node`` on operands of the same types. It is always a new node, which keeps the order of ids."""
    return Tensor(node.op, inputs, node.shape, node.dtype) if inputs else node
