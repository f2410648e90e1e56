"""Pooling: ONNX's own operators where runtimes take them, else reductions over patches."""

from __future__ import annotations

from typing import Any

from staticgraph.exporters.onnx_export.builder import Value
from staticgraph.exporters.onnx_export.patches import cell_table, end_pads, geometry, is_fixed, reads_padding
from staticgraph.exporters.onnx_export.reductions import may_drift
from staticgraph.exporters.onnx_export.translator import Rules, Translator
from staticgraph.ir.dtypes import FLOAT32, FLOAT64, INT32, is_float
from staticgraph.ir.sizes import product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import sum_over
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.leaves import Iota
from staticgraph.ops.patches import Col2im, Im2col
from staticgraph.ops.pooling import MaxPooling, PoolChoice, PoolPick, SumPooling, Unpool
from staticgraph.ops.reductions import Max, Min
from staticgraph.ops.shaping import Ints, reshape
from staticgraph.ops.window import Window


def _attributes(window: Window) -> dict[str, Any] | None:
    """None beyond what onnxruntime pools: three axes, and windows that hold more than padding."""
    if not is_fixed(window):
        return None
    ends, surplus = end_pads(window)
    hollow = any(pad >= kernel for pad, kernel in zip(window.pad + ends, window.kernel * 2, strict=True))
    return None if surplus or hollow or window.ndim > 3 or max(window.dilate) > 1 else geometry(window, ends)


def _kernel_axes(window: Window) -> Ints:
    return tuple(range(2, 2 + window.ndim))


def _offsets(window: Window) -> Tensor:
    return Iota(window.kernel + (1,) * window.ndim, INT32)()


def _for_each_tap(window: Window, y: Tensor) -> Tensor:
    return reshape(y, y.shape[:2] + (1,) * window.ndim + window.out)


def _chosen(window: Window, choice: Tensor) -> Tensor:
    return apply("equal", _for_each_tap(window, choice), _offsets(window))


def average_pool(onnx: Translator, window: Window, x: Tensor, count_padding: bool) -> Value | None:
    if x.dtype != FLOAT32 or 0 in x.shape or (attributes := _attributes(window)) is None or may_drift(window.taps):
        return None
    return onnx.op("AveragePool", onnx.value(x), count_include_pad=int(count_padding), **attributes)


def _sum(onnx: Translator, node: Tensor, op: SumPooling, x: Tensor) -> Value | Tensor:
    mean = average_pool(onnx, op.window, x, count_padding=True)
    return op.expand(x) if mean is None else onnx.op("Mul", mean, onnx.constant(op.window.taps, x.dtype))


def _max(onnx: Translator, node: Tensor, op: MaxPooling, x: Tensor) -> Value | Tensor:
    """onnxruntime's MaxPool may skip a NaN, and gives the lowest finite number for minus infinity."""
    if (attributes := _attributes(op.window)) is None or x.dtype == FLOAT64:
        return reshape(Max(_kernel_axes(op.window))(Im2col(op.window, "-inf")(x)), node.shape)
    if not is_float(x.dtype):
        return onnx.op("MaxPool", onnx.value(x), **attributes)
    value = onnx.cast(onnx.value(x), FLOAT32)
    if value.node.op_type == "Relu":
        largest = onnx.op("MaxPool", value, **attributes)
    else:  # Among halves the lowest finite number can only stand for minus infinity, and doubling makes it so.
        halves = onnx.guard("Mul", value, onnx.constant(0.5, FLOAT32))
        largest = onnx.guard("Mul", onnx.op("MaxPool", halves, **attributes), onnx.constant(2, FLOAT32))
        value = onnx.op("Relu", halves)
    # Without negative terms, a mean is NaN just where its window holds one. Min and Max pass that on, and nothing else.
    mean = onnx.op("AveragePool", value, count_include_pad=1, **attributes)
    return onnx.cast(onnx.guard("Max", largest, onnx.op("Min", mean, largest)), x.dtype)


def _choice(onnx: Translator, node: Tensor, op: PoolChoice, x: Tensor) -> Tensor:
    """MaxPool's indices would not do: ONNX leaves open which of several maxima they name."""
    window, axes = op.window, _kernel_axes(op.window)
    col = Im2col(window, "-inf")(x)
    hit = ~(col < Max(axes)(col))
    if not reads_padding(window):
        return reshape(Min(axes)(where(hit, _offsets(window), window.taps)), node.shape)
    inside = cell_table(window) < product(window.size)
    first = reshape(Min(axes)(where(hit & inside, _offsets(window), window.taps)), node.shape)
    return where(first < window.taps, first, -1)


def _pick(onnx: Translator, node: Tensor, op: PoolPick, x: Tensor, choice: Tensor) -> Tensor:
    picked = where(_chosen(op.window, choice), Im2col(op.window)(widen(x)), 0)
    return cast(reshape(sum_over(picked, _kernel_axes(op.window)), node.shape), x.dtype)


def _unpool(onnx: Translator, node: Tensor, op: Unpool, y: Tensor, choice: Tensor) -> Tensor:
    return Col2im(op.window)(where(_chosen(op.window, choice), _for_each_tap(op.window, y), 0))


RULES: Rules = {SumPooling: _sum, MaxPooling: _max, PoolChoice: _choice, PoolPick: _pick, Unpool: _unpool}
