"""Binding named sizes, and expanding composites into primitives."""

from __future__ import annotations

from collections.abc import Mapping

from staticgraph.errors import BoundsError, ShapeError
from staticgraph.ir.graph import Graph, moved
from staticgraph.ir.origin import inherited
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.leaves import Input


def specialize(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """Give every named size its value, and run the checks that waited for it."""

    def bind(node: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        if node.op.kind is Kind.LEAF and not isinstance(node.op, Input):
            return node
        try:
            return node.op.bind(sizes)(*inputs)
        except (ShapeError, BoundsError) as error:
            bound = ", ".join(f"{name}={size}" for name, size in sizes.items())
            raise type(error)(f"{error} (with {bound or 'no sizes'}; built at {node.origin})") from None

    return graph.rebuild(bind)


def expand(graph: Graph) -> Graph:
    """Replace composites by primitives, keeping the order in which nodes were built."""

    def expand_one(node: Tensor) -> Tensor:
        if node.op.kind is not Kind.COMPOSITE:
            return node
        inherited.set(node.origin._replace(composite=node.origin.composite or node.op.name))
        return node.op.expand(*node.inputs)

    while any(node.op.kind is Kind.COMPOSITE for node in graph.nodes):
        graph = graph.rebuild(lambda node, inputs: expand_one(moved(node, inputs)))
    return graph
