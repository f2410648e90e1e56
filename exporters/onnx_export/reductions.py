"""Reductions, and the softmax and normalization operators that are built on them."""

from __future__ import annotations

import math
from typing import Any

from staticgraph.exporters.onnx_export.builder import Value
from staticgraph.exporters.onnx_export.translator import Rules, Translator, expanded
from staticgraph.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, is_float
from staticgraph.ir.sizes import Dim, at_most, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import Reduce, Sum, SumTo, sum_over
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.normalization import FixedNormalization, Normalization
from staticgraph.ops.ordering import Argsort
from staticgraph.ops.reductions import Argmax, BatchMean, Max, Mean, Min, Variance
from staticgraph.ops.shaping import Ints, reshape, resized
from staticgraph.ops.softmax import CrossEntropy, LogSoftmax, Softmax
from staticgraph.runtime.state import Variable

MOST_FLOAT32_TERMS = 4096
REDUCTIONS = {Sum: "ReduceSum", Max: "ReduceMax", Min: "ReduceMin", Mean: "ReduceMean", BatchMean: "ReduceMean"}


def _widened(onnx: Translator, x: Tensor) -> Value:
    return onnx.cast(onnx.value(x), INT32 if x.dtype.itemsize == 1 else x.dtype)


def summand(onnx: Translator, x: Tensor, count: Dim) -> Value:
    """A runtime may add one value after the other, and so many float32 values would drift."""
    may_drift = is_float(x.dtype) and not at_most(count, MOST_FLOAT32_TERMS)
    return onnx.cast(onnx.value(x), FLOAT64) if may_drift else _widened(onnx, x)


def _has_nan(onnx: Translator, x: Tensor, axes: Ints) -> tuple[Value, Value]:
    """For each element as an int32, and for each reduction as a bool. ONNX does not say what an extreme of NaN is."""
    each = onnx.cast(onnx.op("IsNaN", onnx.value(x), dtype=BOOL), INT32)
    return each, onnx.cast(onnx.op("ReduceMax", each, onnx.constant(axes)), BOOL)


def _reduce(onnx: Translator, node: Tensor, op: Reduce, x: Tensor) -> Value | Tensor:
    if not op.axes:
        return x
    name, axes = REDUCTIONS[type(op)], onnx.constant(op.axes)
    if isinstance(op, Mean) and x.dtype == FLOAT32 and x.ndim == 4 and op.axes == (2, 3):
        return onnx.op("GlobalAveragePool", onnx.value(x))
    if not isinstance(op, Max | Min):
        return onnx.cast(onnx.op(name, summand(onnx, x, product(x.shape[a] for a in op.axes)), axes), x.dtype)
    extreme = onnx.cast(onnx.op(name, _widened(onnx, x), axes), x.dtype)
    if not is_float(x.dtype):
        return extreme
    return onnx.op("Where", _has_nan(onnx, x, op.axes)[1], onnx.constant(math.nan, x.dtype), extreme, dtype=x.dtype)


def _argmax(onnx: Translator, node: Tensor, op: Argmax, x: Tensor) -> Value:
    place = onnx.op("ArgMax", _widened(onnx, x), dtype=INT64, axis=op.axes[0])
    if is_float(x.dtype):
        is_nan, has_nan = _has_nan(onnx, x, op.axes)
        place = onnx.op("Where", has_nan, onnx.op("ArgMax", is_nan, dtype=INT64, axis=op.axes[0]), place, dtype=INT64)
    return onnx.cast(place, INT32)


def _argsort(onnx: Translator, node: Tensor, op: Argsort, x: Tensor) -> Value:
    """ONNX does not say where a NaN goes, so it is sorted as infinity."""
    keys = onnx.value(where(apply("equal", x, x), x, math.inf) if is_float(x.dtype) else x)
    like = [Value(keys.node, dtype, node.shape) for dtype in (x.dtype, INT64)]
    return onnx.several("TopK", [keys, onnx.sizes([op.count])], like, axis=-1, largest=int(op.descending))[1]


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
    **dict.fromkeys(REDUCTIONS, _reduce),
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
