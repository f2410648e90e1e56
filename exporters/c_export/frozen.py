"""Weights that a step never changes, as constants for read-only memory, in the form in which kernels read them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import UnionType

import numpy as np

from staticgraph.backends.native.convolution.forward import PackFilters, packed_filters
from staticgraph.backends.native.target import NativeTarget
from staticgraph.ir.dtypes import Array
from staticgraph.ir.extents import varies
from staticgraph.ir.graph import StepGraph, moved
from staticgraph.ir.tensor import Kind, Op, Several, Tensor
from staticgraph.ops.convolution import ConvolutionPass
from staticgraph.ops.einsum import Einsum
from staticgraph.ops.leaves import Constant, constant
from staticgraph.ops.widening import widening_of
from staticgraph.passes.rewrites.invariants import invariant_nodes
from staticgraph.runtime.state import Variable

# A result may take the flash of float32 weights in place of int8 ones, but not that of an outer product.
MOST_GROWTH, SMALL_BYTES = 4, 1024


def with_constants(graph: StepGraph, values: Mapping[Variable, Array]) -> StepGraph:
    return graph.rewrite(lambda node: constant(values[node]) if isinstance(node, Variable) and node in values else node)


def _folded(graph: StepGraph, readers: type[Op] | UnionType) -> StepGraph:
    """Does the work on constants now, however large they are. Views stay, since they take no memory, and so does the
    widening of what ``readers`` read."""
    narrow = {widening_of(x) for node in graph.nodes if isinstance(node.op, readers) for x in node.inputs}
    values: dict[Tensor, Array] = {}
    held: dict[Tensor, int] = {}  # The bytes behind each value.

    def compute(node: Tensor) -> Array | None:
        op, operands = node.op, [values[x] for x in node.inputs]
        if isinstance(op, PackFilters):
            return packed_filters(op, *operands)
        if op.kind is Kind.HOST or op.may_refuse or isinstance(op, Several) or type(op).reference is Op.reference:
            return None
        if op.kind is not Kind.VIEW and node.nbytes > SMALL_BYTES + MOST_GROWTH * sum(held[x] for x in node.inputs):
            return None
        try:
            with np.errstate(all="ignore"):
                return np.asarray(op.reference(*operands))
        except NotImplementedError:  # The backend's own form of an operator.
            return None

    def fold(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        node = moved(old, inputs)
        if not isinstance(node.op, Constant):
            is_known = node.inputs and old not in narrow and all(x in values for x in node.inputs)
            if not is_known or varies(*node.shape) or not node.op.is_fixed or (value := compute(node)) is None:
                return node
            if node.op.kind is Kind.VIEW:
                values[node], held[node] = value, min(node.nbytes, held[node.inputs[0]])
                return node
            node = constant(value)
        values[node], held[node] = node.op.reference(), node.nbytes
        return node

    return graph.rebuild(fold)


class FlashTarget(NativeTarget):
    """What the native backend would compute once from the weights and keep in its arena, this one makes a constant."""

    def lower(self, graph: StepGraph, invariant: Collection[Tensor]) -> StepGraph:
        graph = _folded(graph, Einsum | ConvolutionPass)
        return _folded(super().lower(graph, invariant_nodes(graph) if invariant else ()), Einsum)
