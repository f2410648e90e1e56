"""Holding frozen weights as int8, with a scale for each output of their layer.

The products stay in float32 here. A backend sees that an operand is quantized, and may then multiply integers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from staticgraph.ir.extents import varies
from staticgraph.ir.graph import Graph, StepGraph, moved
from staticgraph.ir.origin import inheriting
from staticgraph.ir.sizes import Size
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.convolution import ConvolutionPass
from staticgraph.ops.indexing import Take
from staticgraph.ops.leaves import State
from staticgraph.ops.loop import Body, Loop, Port, Role, role_of
from staticgraph.ops.precision import FIRST_LAYER, LOSS_GRADIENT, int8_weight, is_product, may_round, output_axes
from staticgraph.ops.quantized import Quantized, as_quantized, quantize
from staticgraph.ops.shaping import Ints, Transpose
from staticgraph.passes.rewrites.invariants import invariant_nodes

LEAST_WEIGHTS, LEAST_SHARING = 512, 8  # In all, and for each scale.
LEAST_TABLE_WEIGHTS = 1 << 14
FIRST_SHARE = 0.005  # Of all weights.


def _untransposed(x: Tensor, axes: Ints) -> tuple[Tensor, Ints]:
    while isinstance(op := x.op, Transpose):
        x, axes = x.inputs[0], tuple(op.axes[axis] for axis in axes)
    return x, axes


def _weights(graph: Graph, still: Callable[[Tensor], bool]) -> Iterator[tuple[Tensor, Ints]]:
    """Each use of a value that stands still as a weight, with the axes of its outputs."""
    for node in graph.nodes:
        if isinstance(node.op, Loop):
            captures = node.op.body.of_role(Role.CAPTURE, node.inputs)
            ports = {port for port, x in captures.items() if still(x)}
            inner = _weights(node.op.body, lambda x, ports=ports: _untransposed(x, ())[0] in ports)  # type: ignore[misc]
            yield from (_untransposed(captures[port], axes) for port, axes in inner)
        elif is_product(node) and may_round(node) and not still(node):
            for place, x in enumerate(node.inputs):
                if still(x) and (axes := output_axes(node, place)) is not None:
                    yield _untransposed(x, axes)
        elif isinstance(node.op, Take) and may_round(node) and not still(node):
            table = node.inputs[0]
            is_parameter = getattr(table, "trainable", False) or getattr(table, "frozen", False)  # State may be data.
            if is_parameter and still(table) and table.count >= LEAST_TABLE_WEIGHTS:
                yield table, (0,)


def _moved_as(composite: str, node: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
    with inheriting(node.origin._replace(composite=composite)):
        return moved(node, inputs)


def _is_fixed(x: Tensor) -> bool:
    return not varies(*x.shape) and not any(isinstance(size, Size) for size in x.shape)


def _first_layers(weights: Sequence[Tensor]) -> set[Tensor]:
    """They stay in float32. Later layers amplify their errors, in a published resnet50 to the size of its signal."""
    counts = [weight.count for weight in weights]
    most = FIRST_SHARE * sum(counts)
    first = (weight for weight, so_far in zip(weights, itertools.accumulate(counts), strict=True) if so_far <= most)
    return {weight for weight in first if as_quantized(weight) is None}


def _is_worth_it(x: Tensor, axes: Ints) -> bool:
    if not _is_fixed(x) or as_quantized(x) is not None:
        return False
    return x.count >= max(LEAST_WEIGHTS, LEAST_SHARING * math.prod(x.dims[axis] for axis in axes))


def quantize_weights(
    graph: StepGraph, store: Callable[[Tensor, Quantized], Quantized] = lambda weight, quantized: quantized
) -> StepGraph:
    """The first use of a weight decides its scales, and all uses then see the same rounded values."""
    stored = graph.descendants(node for node in graph.nodes if isinstance(node.op, State))
    frozen, chosen = invariant_nodes(graph) & stored, dict[Tensor, Ints]()
    for weight, axes in _weights(graph, frozen.__contains__):
        chosen.setdefault(weight, axes)
    first = _first_layers([weight for weight in chosen if _is_fixed(weight)])
    chosen = {weight: axes for weight, axes in chosen.items() if _is_worth_it(weight, axes) and weight not in first}
    filters = {node.inputs[1] for node in graph.nodes if isinstance(node.op, ConvolutionPass)}

    def build(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        is_first = is_product(old) and any(_untransposed(x, ())[0] in first for x in old.inputs)
        node = _moved_as(FIRST_LAYER, old, inputs) if is_first else moved(old, inputs)
        return store(old, quantize(node, chosen[old], old in filters)).dequantized() if old in chosen else node

    return graph.rebuild(build) if chosen else graph


def spare_loss_gradients(graph: StepGraph) -> StepGraph:
    """The first product of a backward pass does not quantize its operand.

    A softmax's gradient is one large entry and many small ones, which cancel it. In eight bits the small ones beside it
    become zeros, and the result is then so biased that a language model does not learn.
    """
    products = {node for node in graph.nodes if node.origin.backward and is_product(node)}
    later = graph.descendants(products)
    first = {node for node in products if later.isdisjoint(node.inputs) and int8_weight(node) is not None}

    def build(old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        return _moved_as(LOSS_GRADIENT, old, inputs) if old in first else moved(old, inputs)

    return graph.rebuild(build) if first else graph


def dequantize_in_bodies(graph: StepGraph) -> StepGraph:
    """A loop captures the bytes of a quantized weight, so that its products see them."""

    def rule(node: Tensor) -> Tensor:
        if not isinstance(node.op, Loop):
            return node
        body, operands, values = node.op.body, dict[Tensor, Tensor](), dict[Tensor, Tensor]()
        for port, x in zip(body.ports, node.inputs, strict=True):
            quantized = as_quantized(x) if role_of(port) is Role.CAPTURE else None
            if quantized is None:
                operands[port] = x
                continue
            inner = [None if y is None else Port(Role.CAPTURE, y.shape, y.dtype)() for y in quantized]
            operands |= {a: b for a, b in zip(inner, quantized, strict=True) if a is not None and b is not None}
            values[port] = Quantized(*inner).dequantized()  # type: ignore[arg-type]
        if not values:
            return node
        new = body.rebuild(lambda old, inputs: values[old] if old in values else moved(old, inputs))
        return replace(node.op, body=Body(operands, new.next_carries, new.collected))(*operands.values())

    return graph.rewrite(rule) if any(isinstance(node.op, Loop) for node in graph.nodes) else graph
