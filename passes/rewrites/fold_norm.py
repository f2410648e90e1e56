"""Folding a normalization with fixed statistics into the convolution before it.

This happens only where the step changes neither the weights nor the statistics, and nothing else reads the convolution.
It reorders arithmetic.
"""

from __future__ import annotations

from staticgraph.ir.graph import StepGraph, moved
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import Broadcast
from staticgraph.ops.convolution import Convolution
from staticgraph.ops.elementwise import is_function
from staticgraph.ops.normalization import FixedNormalization
from staticgraph.ops.shaping import reshape, resized
from staticgraph.passes.rewrites.invariants import invariant_nodes


def fold_normalization(graph: StepGraph) -> StepGraph:
    """Only where the weights and statistics stand still, so that scaling them is hoisted out of the call."""
    if not any(type(node.op) is FixedNormalization for node in graph.nodes):
        return graph
    outputs = set(graph.outputs)
    invariant = invariant_nodes(graph)

    def private(node: Tensor) -> bool:
        return node not in outputs and len(graph.users(node)) == 1

    def has_bias(x: Tensor, shape: object) -> bool:
        bias = x.inputs[1] if is_function(x, "add") else x
        return bias in invariant and isinstance(bias.op, Broadcast) and (1, *bias.inputs[0].shape) == shape

    def fold(node: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        if type(node.op) is not FixedNormalization or node.ndim < 3 or not invariant.issuperset(node.inputs[1:]):
            return moved(node, inputs)
        per_channel = resized((1,) * node.ndim, 1, node.shape[1])
        x = node.inputs[0]
        biased = has_bias(x, per_channel) and private(x)
        source = x.inputs[0] if biased else x
        foldable = isinstance(source.op, Convolution) and private(source) and source.inputs[1] in invariant
        if not foldable or any(operand.shape != per_channel for operand in inputs[1:]):
            return moved(node, inputs)
        y, gamma, beta, mean, var = inputs
        if biased:
            y, mean = y.inputs[0], mean - y.inputs[1].inputs[0]
        image, weights = y.inputs
        scale = gamma * node.op.inverse_deviation(var)
        scaled = weights * reshape(scale, resized((1,) * node.ndim, 0, node.shape[1]))
        return y.op(image, scaled) + (beta - mean * scale)

    return graph.rebuild(fold)
