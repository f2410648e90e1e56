"""Constant folding, common subexpressions and local rewrites. All keep NaN, infinity and signed zero.

So ``x + 0`` and ``x * 0`` stay. Nothing large is folded, and no kernel sees an empty tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from staticgraph.ir.extents import varies
from staticgraph.ir.graph import AnyGraph
from staticgraph.ir.sizes import product
from staticgraph.ir.tensor import Kind, Op, Several, Tensor
from staticgraph.ops.broadcast import Broadcast, Reduce, broadcast, common_shape
from staticgraph.ops.cast import Cast, Copy
from staticgraph.ops.elementwise import Elementwise, is_function, where
from staticgraph.ops.indexing import CheckIndex, Take
from staticgraph.ops.leaves import Constant, constant
from staticgraph.ops.pooling import MaxPooling, PoolChoice, Unpool
from staticgraph.ops.quantized import BYTES, Quantized, as_quantized
from staticgraph.ops.shaping import Reshape, Transpose, reshape, transpose
from staticgraph.ops.slicing import Concat, Pad, Slice
from staticgraph.ops.widening import widens

FOLD_LIMIT = 1 << 16  # Larger work on constants is hoisted instead, so that planning allocates nothing big.
MOST_WIDENED = 8  # Bytes of a constant. More are weights, which stay narrow.


def splat(node: Tensor) -> np.generic | None:
    """The value of a constant whose elements are all the same one."""
    source = node.inputs[0] if isinstance(node.op, Broadcast) else node
    if isinstance(source.op, Constant) and source.count == 1:
        value: np.generic = source.op.reference().flat[0]
        return value
    return None


def without_empty(node: Tensor) -> Tensor:
    """No kernel has to handle an empty tensor."""
    if node.op.kind is Kind.LEAF:
        return node
    if 0 in node.shape:
        return constant(np.zeros(node.dims, node.dtype))
    if any(0 in x.shape for x in node.inputs):
        return node.op.without_empty_operands(node)
    return node


def _fold_constants(node: Tensor) -> Tensor:
    if not node.inputs or node.op.kind is Kind.HOST or isinstance(node.op, Broadcast | Copy | Several):
        return node
    operands = [x.inputs[0] if isinstance(x.op, Broadcast) else x for x in node.inputs]
    if not all(isinstance(x.op, Constant) for x in operands):
        return node
    if widens(node) and node.inputs[0].dtype in BYTES and operands[0].count > MOST_WIDENED:
        return node
    if type(node.op).reference is Op.reference:  # A backend's own operator, which is hoisted instead.
        return node
    if not node.op.is_fixed or varies(*node.shape, *(size for x in node.inputs for size in x.shape)):
        return node
    if max(node.count, node.op.flops(node), *(x.count for x in node.inputs)) > FOLD_LIMIT:
        return node
    arrays = (np.broadcast_to(x.op.reference(), used.dims) for x, used in zip(operands, node.inputs, strict=True))
    with np.errstate(all="ignore"):
        return constant(np.asarray(node.op.reference(*arrays)))


def _collapse_views(node: Tensor) -> Tensor:
    op = node.op
    if isinstance(op, Concat) and len(node.inputs) == 1:
        return node.inputs[0]
    if isinstance(op, Pad) and node.shape == node.inputs[0].shape and set(op.steps) <= {1}:
        return node.inputs[0]
    if op.kind is not Kind.VIEW:
        return node
    (x,) = node.inputs
    keeps_order = isinstance(op, Reshape | Broadcast) or (isinstance(op, Slice) and min(op.steps, default=1) > 0)
    if keeps_order and node.count == x.count and (x.shape == node.shape or not isinstance(op, Reshape)):
        return reshape(x, node.shape)
    if isinstance(x.op, Broadcast) and x.inputs[0].count == 1:
        return broadcast(reshape(x.inputs[0], ()), node.shape)
    if isinstance(op, Reshape | Broadcast) and type(x.op) is type(op):
        return op(x.inputs[0])
    if isinstance(op, Transpose) and isinstance(x.op, Transpose):
        return transpose(x.inputs[0], [x.op.axes[axis] for axis in op.axes])
    if isinstance(op, Slice) and isinstance(x.op, Slice):
        starts = tuple(a + step * b for a, step, b in zip(x.op.starts, x.op.steps, op.starts, strict=True))
        return Slice(starts, tuple(a * b for a, b in zip(x.op.steps, op.steps, strict=True)), op.shape)(x.inputs[0])
    return node


def _part_of_concatenation(node: Tensor) -> Tensor:
    """A slice that takes back one part, as from the real and imaginary parts of a spectrum."""
    if not isinstance(node.op, Slice) or not isinstance(joined := node.inputs[0].op, Concat):
        return node
    starts, parts = node.op.starts, node.inputs[0].inputs
    if set(node.op.steps) != {1} or varies(*starts, *(part.shape[joined.axis] for part in (node, *parts))):
        return node
    start = 0
    for part in parts:
        if start == starts[joined.axis]:
            return part if part.shape == node.shape else node
        start += part.dims[joined.axis]
    return node


def _before_broadcast(node: Tensor) -> Tensor:
    """Work on broadcast operands is done once, before they are repeated."""
    if node.op.kind is not Kind.MAP or not isinstance(node.op, Elementwise | Cast | CheckIndex):
        return node
    if not all(isinstance(x.op, Broadcast) for x in node.inputs):
        return node
    small = [x.inputs[0] for x in node.inputs]
    shape = common_shape(node.op.name, [x.shape for x in small])
    if product(shape) == node.count:
        return node
    return broadcast(node.op(*(broadcast(x, shape) for x in small)), node.shape)


def _drop_identities(node: Tensor) -> Tensor:
    op = node.op
    if isinstance(op, Reduce):
        axes = tuple(axis for axis in op.axes if node.inputs[0].shape[axis] != 1)
        return node if axes == op.axes else type(op)(axes)(*node.inputs) if axes else node.inputs[0]
    if not isinstance(op, Elementwise):
        return node
    x, first, last = node.inputs[0], splat(node.inputs[0]), splat(node.inputs[-1])
    if op.function == "where" and first is not None:
        return node.inputs[1 if first else 2]
    if op.function == "logical_and" and first is not None:
        return node.inputs[1 if first else 0]
    if op.function == "multiply" and first == 1:
        return node.inputs[1]
    if last is None or len(node.inputs) != 2:
        return node
    if op.function in ("multiply", "divide", "power") and last == 1:
        return x
    # Only -0.0 can be added without turning -0.0 into 0.0.
    negative = math.copysign(1, last.item()) < 0
    if last == 0 and op.function == ("add" if negative else "subtract"):
        return x
    if op.function == "power" and last in (2, 3):
        return x * x if last == 2 else x * x * x
    return node


def _mask_before_unpooling(node: Tensor) -> Tensor:
    """ReLU's mask is needed only where pooling chose, and there it is that of the pooled value.

    So the backward pass does not keep the large activation.
    """
    if not is_function(node, "where"):
        return node
    mask, spread, other = node.inputs
    if not isinstance(spread.op, Unpool) or not is_function(mask, "less"):
        return node
    (gy, choice), (bound, x) = spread.inputs, mask.inputs
    zero = splat(other)
    if choice.op != PoolChoice(spread.op.window) or choice.inputs[0] is not x or splat(bound) != 0:
        return node
    if zero is None or any(zero.tobytes()):
        return node
    return spread.op(where(MaxPooling(spread.op.window)(x) > 0, gy, 0), choice)


def _take_before_dequantizing(node: Tensor) -> Tensor:
    table = as_quantized(node.inputs[0]) if isinstance(node.op, Take) else None
    if table is None:
        return node
    index = node.inputs[1]

    def rows(x: Tensor | None) -> Tensor | None:
        return x if x is None else node.op(x, index) if x.shape[0] != 1 else reshape(x, x.shape[1:])

    return Quantized(node.op(table.values, index), rows(table.scale), rows(table.zero)).dequantized()


RULES: tuple[Callable[[Tensor], Tensor], ...] = (
    without_empty,
    _collapse_views,
    _part_of_concatenation,
    _before_broadcast,  # Before folding, so that a large fill stays one number.
    _drop_identities,
    _fold_constants,
    _mask_before_unpooling,
    _take_before_dequantizing,
)


def simplify(graph: AnyGraph) -> AnyGraph:
    """Dead code goes too, since a graph holds only what its outputs need."""
    first: dict[tuple[Op, tuple[Tensor, ...]], Tensor] = {}
    settled: set[Tensor] = set()

    def settle(node: Tensor) -> Tensor:
        # This recurses only through the few nodes that one rule has just built.
        if node in settled:
            return node
        if node.op.kind is Kind.LEAF and not isinstance(node.op, Constant):
            return node
        inputs = tuple(map(settle, node.inputs))
        key = (node.op, inputs)
        if (result := first.get(key)) is None:
            result = node = node if inputs == node.inputs else Tensor(node.op, inputs, node.shape, node.dtype)
            for rule in RULES:
                if (changed := rule(node)) is not node:
                    result = settle(changed)
                    break
            first[key] = result
            settled.add(result)
        return result

    return graph.rewrite(settle)
