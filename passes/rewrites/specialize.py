"""Binding named sizes, and expanding composites into primitives.

Checks that waited for a size run now, and name the line that built the operator. Each new node keeps the layer and the
source line of its composite.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import cast

from staticgraph.errors import BoundsError, ShapeError
from staticgraph.ir.extents import known
from staticgraph.ir.graph import AnyGraph, moved, nodes_behind
from staticgraph.ir.origin import inherited
from staticgraph.ir.sizes import Binding
from staticgraph.ir.tensor import Kind, Several, Tensor
from staticgraph.ops.leaves import Input
from staticgraph.ops.loop import Loop, Port, with_bodies


def specialize(graph: AnyGraph, sizes: Mapping[str, int]) -> AnyGraph:
    """Give every named size its value, and run the checks that waited for it."""
    if not sizes:
        return graph
    return _bound(graph, Binding(sizes))


def _bound(graph: AnyGraph, value_of: Binding) -> AnyGraph:
    bound_op = functools.cache(lambda op: op.bind(value_of))
    changed: set[Tensor] = set()  # Their shapes had named sizes.

    def bind(node: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        if node.op.kind is Kind.LEAF and not isinstance(node.op, Input | Port):
            return node
        if node.op.is_fixed and changed.isdisjoint(node.inputs):
            return moved(node, inputs)
        op = with_bodies(node, lambda body: _bound(body, value_of))
        try:
            bound_node = cast(Tensor, bound_op(op)(*inputs))
            if bound_node.shape != node.shape or isinstance(op, Several):
                changed.add(node)
            return bound_node
        except (ShapeError, BoundsError) as error:
            bound = ", ".join(f"{name}={known(size)}" for name, size in value_of.sizes.items())
            raise type(error)(f"{error} (with {bound}; built at {node.origin})") from None

    return graph.rebuild(bind)


def expand(graph: AnyGraph, keeps: Callable[[Tensor], bool] = lambda composite: False) -> AnyGraph:
    """Replace composites by primitives, keeping the order in which nodes were built."""

    expanded: dict[Tensor, Tensor] = {}

    def primitive(node: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        if node.op.kind is Kind.COMPOSITE and not keeps(node):
            inherited.set(node.origin._replace(composite=node.origin.composite or node.op.name))
            result = inside(node.op.expand(*inputs))
        elif isinstance(node.op, Loop):
            result = with_bodies(node, lambda body: expand(body, keeps))(*inputs)
        else:
            result = moved(node, inputs)
        expanded[result] = result
        return result

    def inside(result: Tensor) -> Tensor:
        for node in nodes_behind(result, known=expanded):
            expanded[node] = primitive(node, tuple(map(expanded.__getitem__, node.inputs)))
        return expanded[result]

    return graph.rebuild(primitive)
