"""The nodes behind some outputs, in a stable order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Mapping
from functools import cached_property
from operator import attrgetter
from typing import Any, Self, TypeVar

import networkx as nx
import numpy as np

from staticgraph.ir.dtypes import Array
from staticgraph.ir.origin import inherited
from staticgraph.ir.tensor import Several, Tensor, next_id


def nodes_behind(*outputs: Tensor, known: Container[Tensor] = ()) -> list[Tensor]:
    """``outputs`` and what they depend on, operands first. The walk stops at what is ``known``."""
    seen = {node for node in outputs if node not in known}
    pending = list(seen)
    while pending:
        for operand in pending.pop().inputs:
            if operand not in seen and operand not in known:
                seen.add(operand)
                pending.append(operand)
    return sorted(seen, key=attrgetter("id"))


class Older:
    """The nodes that existed when it was made."""

    def __init__(self) -> None:
        self._first_id = next_id()

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Tensor) and node.id < self._first_id


class Graph:
    """Every node that ``outputs`` depend on, operands first."""

    def __init__(self, outputs: Iterable[Tensor]) -> None:
        self.outputs = tuple(outputs)
        self.nodes = nodes_behind(*self.outputs)

    @cached_property
    def digraph(self) -> nx.DiGraph[Tensor]:
        """The networkx view, with an edge from each operand to its user."""
        digraph: nx.DiGraph[Tensor] = nx.DiGraph()
        digraph.add_nodes_from(self.nodes)
        digraph.add_edges_from((operand, node) for node in self.nodes for operand in node.inputs)
        return digraph

    @cached_property
    def _outputs(self) -> frozenset[Tensor]:
        return frozenset(self.outputs)

    def is_output(self, node: Tensor) -> bool:
        return node in self._outputs

    def users(self, node: Tensor) -> Collection[Tensor]:
        return self.digraph.succ[node]

    def descendants(self, sources: Iterable[Tensor], through: Callable[[Tensor], bool] | None = None) -> set[Tensor]:
        """``sources`` and all that follows from them, by way of the nodes that ``through`` accepts."""
        starts = {node for node in sources if node in self.digraph}
        view = self.digraph
        if through is not None:
            view = nx.subgraph_view(view, filter_node=lambda node: node in starts or through(node))
        return set().union(*nx.bfs_layers(view, list(starts)))

    def with_outputs(self, outputs: Iterable[Tensor]) -> Self:
        return type(self)(outputs)

    def rebuild(self, build: Callable[[Tensor, tuple[Tensor, ...]], Tensor]) -> Self:
        """Replace each node by ``build(node, its operands' replacements)``. New nodes inherit its origin."""
        replaced: dict[Tensor, Tensor] = {}
        token, replacement = inherited.set(None), replaced.__getitem__
        try:
            for node in self.nodes:
                if inherited.get() is not node.origin:
                    inherited.set(node.origin)
                replaced[node] = build(node, tuple(map(replacement, node.inputs)))
        finally:
            inherited.reset(token)
        return self.with_outputs(replaced[output] for output in self.outputs)

    def rewrite(self, rule: Callable[[Tensor], Tensor]) -> Self:
        """Like ``rebuild``, but hand ``rule`` each node already moved onto its new operands."""
        return self.rebuild(lambda node, inputs: rule(moved(node, inputs)))


class StepGraph(Graph):
    """The ``results`` that go to the caller, and as ``updates`` the next value of some state."""

    def __init__(self, results: Iterable[Tensor], updates: Mapping[Any, Tensor]) -> None:
        self.results, self.updates = tuple(results), dict(updates)  # The keys are nodes of ``State``.
        super().__init__([*self.results, *self.updates.values()])

    def with_outputs(self, outputs: Iterable[Tensor]) -> Self:
        tensors, count = list(outputs), len(self.results)
        return type(self)(tensors[:count], dict(zip(self.updates, tensors[count:], strict=True)))


AnyGraph = TypeVar("AnyGraph", bound=Graph)


def moved(node: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
    """``node`` on operands of the same types. It is always a new node, which keeps the order of ids."""
    return Tensor(node.op, inputs, node.shape, node.dtype) if inputs else node


def evaluate(graph: Graph, known: Mapping[Tensor, Array]) -> dict[Tensor, Any]:
    """The value of each node by its operator's reference, unless it is ``known``."""
    values: dict[Tensor, Any] = dict(known)
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if node not in values:
                value = node.op.reference(*(values[x] for x in node.inputs))
                values[node] = value if isinstance(node.op, Several) else np.asarray(value)
    return values
