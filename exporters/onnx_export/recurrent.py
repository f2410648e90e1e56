"""Recurrent layers as ONNX's ``LSTM``, ``GRU`` and ``RNN``."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from staticgraph.exporters.onnx_export.builder import Value
from staticgraph.exporters.onnx_export.translator import Rules, Translator
from staticgraph.ir.dtypes import FLOAT32, INT32, INT64
from staticgraph.ir.graph import nodes_behind
from staticgraph.ir.sizes import Dim, at_most, positive
from staticgraph.ir.tensor import Kind, Tensor
from staticgraph.ops.broadcast import sum_over
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply
from staticgraph.ops.leaves import Constant, Iota, as_tensor
from staticgraph.ops.recurrence import Accumulate, LayerResult
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import Concat, split
from staticgraph.runtime.state import Variable

# The operator, its attributes, and where each of its gates stands in PyTorch's order.
# A cell with a Relu stays a loop: it can overflow to NaN by itself, which onnxruntime's RNN turns into 0.
LAYERS: dict[str, tuple[str, dict[str, object], tuple[int, ...]]] = {
    "lstm": ("LSTM", {}, (0, 3, 1, 2)),
    "gru": ("GRU", {"linear_before_reset": 1}, (1, 0, 2)),
    "tanh": ("RNN", {"activations": ["Tanh"]}, (0,)),
}


def _may_hold_nan(x: Tensor, is_weight: bool) -> bool:
    """Not if it is made of numbers that the file stores. A state that is no weight may be fed anew."""
    for leaf in (node for node in nodes_behind(x) if node.op.kind is Kind.LEAF):
        if isinstance(leaf.op, Constant):
            stored = leaf.op.reference()
        elif isinstance(leaf, Variable) and is_weight:
            stored = leaf.host()
        else:
            return True
        if np.isnan(stored).any():
            return True
    return False


def _meets_nan(op: LayerResult, x: Tensor, weights: Sequence[Tensor], starts: Sequence[Tensor]) -> Tensor:
    """Whether a row has met a NaN: by each step, or by the end. onnxruntime's gates would make a number of it."""

    def nans(values: Tensor, axes: Sequence[int]) -> Tensor:
        return sum_over(cast(apply("not_equal", values, values), FLOAT32), axes)

    infinities = sum_over(cast(apply("equal", abs(x), math.inf), FLOAT32), [2])
    count = nans(x, [2]) + apply("relu", infinities - 1)  # Two of them cancel in some gate.
    count = sum_over(count, [0]) if op.index else Accumulate("add", 0, op.reverse)(count)
    for start in starts:
        count = count + nans(start, [1]) if _may_hold_nan(start, is_weight=False) else count
    for weight in weights:
        count = count + nans(weight, range(weight.ndim)) if _may_hold_nan(weight, is_weight=True) else count
    return reshape(count, count.shape[1:]) > 0 if op.index else count > 0


def _layer_operands(onnx: Translator, op: LayerResult, layer: Sequence[Tensor]) -> list[Value]:
    (x, wx, wh, bx, bh), order, states = layer[:5], LAYERS[op.cell][2], 2 if op.cell == "lstm" else 1

    def gates(*weights: Tensor) -> Tensor:
        parts = [split(weight, 0, [wh.shape[1]] * len(order))[gate] for weight in weights for gate in order]
        joined = Concat(0)(*parts) if len(parts) > 1 else weights[0]
        return reshape(joined, (1, *joined.shape))

    def filled(value: Value, sizes: Mapping[int, Dim]) -> Value:
        """onnxruntime ends the process on an empty batch or sequence, so those get one row of zeros."""
        free = {axis: size for axis, size in sizes.items() if not at_most(1, size)}
        if not free:
            return value
        widths = onnx.sizes([*(0 for _ in free), *(1 - positive(size) for size in free.values())])
        return onnx.guard("Pad", value, widths, onnx.constant(0, value.dtype), onnx.constant(list(free)))

    time, batch = x.shape[:2]
    lengths = [filled(onnx.cast(onnx.value(given), INT32), {0: batch}) for given in layer[5 + states :]]
    starts = [filled(onnx.value(reshape(state, (1, *state.shape))), {1: batch}) for state in layer[5 : 5 + states]]
    weights = map(onnx.value, (gates(wx), gates(wh), gates(bx, bh)))
    return [filled(onnx.value(x), {0: time, 1: batch}), *weights, *(lengths or [onnx.absent]), *starts]


def _layer(onnx: Translator, node: Tensor, op: LayerResult, value: Tensor, *layer: Tensor) -> Value | Tensor:
    """A gradient needs the loop's inner values, and onnxruntime has these operators only for float32."""
    states, width = 2 if op.cell == "lstm" else 1, layer[2].shape[1]
    if onnx.has_gradients or node.dtype != FLOAT32 or not isinstance(width, int) or op.cell not in LAYERS:
        return value
    name, attributes, _ = LAYERS[op.cell]
    attributes = attributes | {"hidden_size": width, "direction": "reverse" if op.reverse else "forward"}
    results = onnx.several(
        name, _layer_operands(onnx, op, layer), [onnx.constant(0, FLOAT32)] * (1 + states), **attributes
    )
    result = onnx.op("Squeeze", results[op.index], onnx.constant([0 if op.index else 1]))
    if free := {axis: size for axis, size in enumerate(node.shape) if not at_most(1, size)}:
        result = onnx.guard("Slice", result, *map(onnx.sizes, ([0] * len(free), free.values(), free)))
    has_lengths, time = len(layer) > 5 + states, layer[0].shape[0]
    spoilt = _meets_nan(op, layer[0], layer[1:5], layer[5 : 5 + states])
    if has_lengths and not op.index:  # Beyond its length a row gives zeros.
        spoilt &= Iota((time, 1, 1), layer[-1].dtype)() < reshape(layer[-1], (1, node.shape[1], 1))
    result = onnx.guard("Where", onnx.compact(spoilt), onnx.constant(math.nan, FLOAT32), result, of=2, dtype=FLOAT32)
    if not op.index or (not has_lengths and at_most(1, time)):
        return result
    # A row of no steps keeps its first state, where ONNX leaves that open.
    steps = reshape(layer[-1], (node.shape[0], 1)) if has_lengths else as_tensor(time, "export_onnx", INT64)
    ran = onnx.compact(steps > 0)
    return onnx.op("Where", ran, result, onnx.value(layer[4 + op.index]), dtype=FLOAT32)


RULES: Rules = {LayerResult: _layer}
