"""Reductions, and the softmax and normalization operators that are built on them."""

from __future__ import annotations

import math
import sys
from typing import Any

from staticgraph.exporters.onnx_export.builder import END, Value
from staticgraph.exporters.onnx_export.translator import Rules, Translator, expanded
from staticgraph.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, is_below_int32, is_float
from staticgraph.ir.sizes import Dim, at_most, positive
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import Sum, SumTo, sum_over
from staticgraph.ops.cast import Cast
from staticgraph.ops.normalization import FixedNormalization, Normalization
from staticgraph.ops.ordering import Argsort
from staticgraph.ops.reductions import Argmax, BatchMean, Max, Mean, Min, Variance, extent
from staticgraph.ops.shaping import Ints, reshape, resized
from staticgraph.ops.softmax import CrossEntropy, LogSoftmax, Softmax
from staticgraph.runtime.state import Variable

MOST_FLOAT32_TERMS = 4096


def _widened(onnx: Translator, x: Tensor) -> Value:
    return onnx.cast(onnx.value(x), INT32 if is_below_int32(x.dtype) else x.dtype)


def may_drift(count: Dim) -> bool:
    """A runtime may add one value after the other, and so many float32 values would drift."""
    return not at_most(count, MOST_FLOAT32_TERMS)


def summand(onnx: Translator, x: Tensor, count: Dim) -> Value:
    return onnx.wide(onnx.value(x)) if is_float(x.dtype) and may_drift(count) else _widened(onnx, x)


def _has_nan(onnx: Translator, x: Tensor, axes: Ints) -> tuple[Value, Value]:
    """For each element as an int32, and for each reduction as a bool. ONNX does not say what an extreme of NaN is."""
    each = onnx.cast(onnx.op("IsNaN", onnx.value(x), dtype=BOOL), INT32)
    return each, onnx.cast(onnx.op("ReduceMax", each, onnx.constant(axes)), BOOL)


def _integer_sum(onnx: Translator, x: Tensor, axes: Ints) -> Value:
    """onnxruntime's ReduceSum goes through float64, which rounds and saturates. Its running totals are exact."""
    total, zeros = _widened(onnx, x), (0,) * x.ndim
    for axis in axes:
        longer = onnx.pad(total, zeros, resized(zeros, axis, 1), onnx.constant(0, total.dtype))  # It may be empty.
        total = onnx.slice(onnx.op("CumSum", longer, onnx.constant(axis)), {axis: (-1, END, 1)})
    return total


def _sum(onnx: Translator, node: Tensor, op: Sum, x: Tensor) -> Value | Tensor:
    if not op.axes:
        return x
    counts = isinstance(x.op, Cast) and x.inputs[0].dtype == BOOL
    if not is_float(x.dtype) and not counts:
        return onnx.cast(_integer_sum(onnx, x, op.axes), x.dtype)
    return onnx.cast(onnx.op("ReduceSum", summand(onnx, x, extent(x, op.axes)), onnx.constant(op.axes)), x.dtype)


def _mean(onnx: Translator, node: Tensor, op: Mean, x: Tensor) -> Value | Tensor:
    if not op.axes:
        return x
    count = extent(x, op.axes)
    if x.dtype == FLOAT32 and x.ndim == 4 and op.axes == (2, 3) and isinstance(count, int) and not may_drift(count):
        return onnx.op("GlobalAveragePool", onnx.value(x))
    mean = onnx.cast(onnx.op("ReduceMean", summand(onnx, x, count), onnx.constant(op.axes)), x.dtype)
    if all(at_most(1, x.shape[axis]) or x.shape[axis] - 1 in onnx.margins for axis in op.axes):
        return mean
    # onnxruntime's mean of nothing is 0, and 0 / 0 is NaN.
    return onnx.guard("Div", mean, onnx.scalar(positive(count), x.dtype))


def _extreme(onnx: Translator, node: Tensor, op: Max | Min, x: Tensor) -> Value | Tensor:
    if not op.axes:
        return x
    extreme = onnx.cast(onnx.op(f"Reduce{type(op).__name__}", _widened(onnx, x), onnx.constant(op.axes)), x.dtype)
    if not is_float(x.dtype):
        return extreme
    has_nan = _has_nan(onnx, x, op.axes)[1]
    return onnx.guard("Where", has_nan, onnx.constant(math.nan, x.dtype), extreme, of=2, dtype=x.dtype)


def _argmax(onnx: Translator, node: Tensor, op: Argmax, x: Tensor) -> Value:
    place = onnx.op("ArgMax", _widened(onnx, x), dtype=INT64, axis=op.axes[0])
    if is_float(x.dtype):
        is_nan, has_nan = _has_nan(onnx, x, op.axes)
        first_nan = onnx.op("ArgMax", is_nan, dtype=INT64, axis=op.axes[0])
        place = onnx.guard("Where", has_nan, first_nan, place, of=2, dtype=INT64)
    return onnx.cast(place, INT32)


def _argsort(onnx: Translator, node: Tensor, op: Argsort, x: Tensor) -> Value:
    """ONNX does not say where a NaN goes, so it is sorted as infinity, and infinity itself just below."""

    def order(keys: Value, count: Dim) -> Value:
        like = [Value(keys.node, dtype) for dtype in (keys.dtype, INT64)]
        return onnx.several("TopK", [keys, onnx.sizes([count])], like, axis=-1, largest=int(op.descending))[1]

    value = onnx.value(x)
    if not is_float(x.dtype):
        return order(value, op.count)
    is_nan, infinity = onnx.op("IsNaN", value, dtype=BOOL), onnx.constant(math.inf, FLOAT64)
    if x.dtype != FLOAT64:
        finite = onnx.guard("Min", onnx.wide(value), onnx.constant(sys.float_info.max, FLOAT64))
        return order(onnx.guard("Where", is_nan, infinity, finite, of=2, dtype=FLOAT64), op.count)
    # float64 has no number to spare. So a first sort parts the NaNs from the rest, and ties then keep that order.
    parted = order(onnx.cast(is_nan, INT64), x.shape[-1])
    keys = onnx.op("GatherElements", onnx.op("Where", is_nan, infinity, value, dtype=FLOAT64), parted, axis=-1)
    return onnx.op("GatherElements", parted, order(keys, op.count), axis=-1)


def _variance(onnx: Translator, node: Tensor, op: Variance, x: Tensor) -> Tensor:
    centred = x - Mean(op.axes)(x)
    return Mean(op.axes)(centred * centred)


def _sum_to(onnx: Translator, node: Tensor, op: SumTo, x: Tensor) -> Tensor:
    """A named size may have been stretched from 1 or not. Splitting its axis into repeats and rest covers both."""
    shape: list[Dim] = []
    axes: list[int] = []
    for size, kept in zip(x.shape, (1,) * (x.ndim - node.ndim) + op.shape, strict=True):
        if size != kept:
            axes.append(len(shape))
            shape.append(size // kept)
        if size == kept or kept != 1:
            shape.append(kept)
    return reshape(sum_over(reshape(x, shape), axes), op.shape)


def _softmax(onnx: Translator, node: Tensor, op: Softmax, x: Tensor) -> Value | Tensor:
    # onnxruntime's float64 LogSoftmax takes its logarithm in float32.
    if len(op.axes) != 1 or (isinstance(op, LogSoftmax) and x.dtype != FLOAT32):
        return op.expand(x)
    return onnx.op(type(op).__name__, onnx.value(x), axis=op.axes[0])


def _momentum(mean: Tensor) -> dict[str, Any]:
    while len(mean.inputs) == 1:
        mean = mean.inputs[0]
    return {"momentum": float(mean.decay)} if isinstance(mean, Variable) and mean.decay is not None else {}


def _normalization(onnx: Translator, node: Tensor, op: FixedNormalization, x: Tensor, *rest: Tensor) -> Value | Tensor:
    if x.dtype == FLOAT32 and x.ndim > 1:  # The attribute epsilon is a float32.
        if all(operand.shape == resized((1,) * x.ndim, 1, x.shape[1]) for operand in rest):
            vectors = (onnx.reshape(onnx.value(operand), x.shape[1:2]) for operand in rest)
            return onnx.op("BatchNormalization", onnx.value(x), *vectors, epsilon=float(op.eps), **_momentum(rest[2]))
        first = x.ndim - len(op.axes)
        trailing = isinstance(op, Normalization) and op.axes[:1] == (first,)
        if trailing and rest[0].shape == rest[1].shape == (1,) * first + x.shape[first:]:
            affine = (onnx.reshape(onnx.value(operand), x.shape[first:]) for operand in rest[:2])
            return onnx.op("LayerNormalization", onnx.value(x), *affine, axis=-len(op.axes), epsilon=float(op.eps))
    return op.expand(x, *rest)


RULES: Rules = {
    Sum: _sum,
    Mean: _mean,
    BatchMean: _mean,
    Max: _extreme,
    Min: _extreme,
    Argmax: _argmax,
    Argsort: _argsort,
    Variance: _variance,
    SumTo: _sum_to,
    Softmax: _softmax,
    LogSoftmax: _softmax,
    CrossEntropy: expanded,  # The runtimes' LogSoftmax rounds a small loss to zero.
    FixedNormalization: _normalization,
    Normalization: _normalization,
}
