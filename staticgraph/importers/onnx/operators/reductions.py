"""Reductions, running totals and the largest elements."""

from __future__ import annotations

from collections.abc import Callable

import staticgraph.functions as F
from staticgraph.forms import integers
from staticgraph.functions.checks import check_image, one_axis
from staticgraph.importers.onnx.call import Call, Converter, counted, distinct_axes, floating, numeric
from staticgraph.importers.onnx.operators.gradients import guarded
from staticgraph.ir.dtypes import INT64, extremes, is_float
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full, sum_over
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.reductions import Max, Mean, Min, extent
from staticgraph.ops.shaping import Ints, reshape, resized
from staticgraph.ops.slicing import narrow, pad
from staticgraph.ops.softmax import LogSumExp

Fold = Callable[[Tensor, Ints], Tensor]  # It keeps the axes, with length 1.


def _extremum(op: type[Max | Min]) -> Fold:
    def fold(x: Tensor, axes: Ints) -> Tensor:
        if extent(x, axes) == 0:
            shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
            return full(shape, extremes(x.dtype)[op is Min], x.dtype)
        return op(axes)(widen(numeric(x))) if axes else x

    return fold


def _mean(x: Tensor, axes: Ints) -> Tensor:
    if not axes:
        return x
    return Mean(axes)(widen(x)) if is_float(x.dtype) else integers.mean(x, axes)


def _norm(x: Tensor, axes: Ints, p: float) -> Tensor:
    return F.norm(floating(x), p, axes, keepdims=True)


def _reduction(fold: Fold) -> Converter:
    def convert(call: Call, x: Tensor, given: Tensor | None = None) -> Tensor:
        axes = tuple(sorted(distinct_axes(call.ints("axes", given), x.ndim)))
        if not axes and not call.get("noop_with_empty_axes"):
            axes = tuple(range(x.ndim))
        y = cast(fold(x, axes), x.dtype)
        return y if call["keepdims"] else reshape(y, [size for axis, size in enumerate(y.shape) if axis not in axes])

    return convert


def _global_pool(fold: Callable[[Call, Tensor, Ints], Tensor]) -> Converter:
    def convert(call: Call, x: Tensor) -> Tensor:
        check_image("pooling", x, None)
        return cast(fold(call, widen(x), tuple(range(2, x.ndim))), x.dtype)

    return convert


def _arg_extremum(call: Call, x: Tensor) -> Tensor:
    axis, find = call.axis(x.ndim), F.argmin if call.node.operator == "ArgMin" else F.argmax
    if call.get("select_last_index"):
        index = (x.shape[axis] - 1) - cast(find(F.flip(numeric(x), axis), axis), INT64)
    else:
        index = cast(find(numeric(x), axis), INT64)
    return F.expand_dims(index, axis) if call["keepdims"] else index


def _top_k(call: Call, x: Tensor, given: Tensor | None = None) -> list[Tensor]:
    (k,) = counted("k", call.sizes("k", given), 1)
    values, indices = F.top_k(numeric(x), k, call.axis(x.ndim), bool(call.get("largest", 1)))
    return [cast(values, x.dtype), cast(indices, INT64)]


def _cumulative(call: Call, x: Tensor, given: Tensor) -> Tensor:
    axis = one_axis("axis", counted("axis", call.ints("axis", given), 1)[0], x.ndim)
    y, size, reverse, multiply = numeric(x), x.shape[axis], bool(call["reverse"]), call.node.operator == "CumProd"
    if call["exclusive"]:  # Each element gives way to the one before it.
        longer = pad(y, resized((0,) * x.ndim, axis, int(not reverse)), resized(x.shape, axis, size + 1), multiply)
        y = narrow(longer, axis, int(reverse), size)
    return cast((F.cumprod if multiply else F.cumsum)(y, axis, reverse=reverse), x.dtype)


CONVERTERS: dict[str, Converter] = {
    "ArgMax": _arg_extremum,
    "ArgMin": _arg_extremum,
    "CumProd": _cumulative,
    "CumSum": _cumulative,
    "GlobalAveragePool": _global_pool(lambda call, x, axes: Mean(axes)(x)),
    "GlobalLpPool": _global_pool(lambda call, x, axes: _norm(x, axes, call["p"])),
    "GlobalMaxPool": _global_pool(lambda call, x, axes: Max(axes)(x)),
    "ReduceL1": _reduction(lambda x, axes: sum_over(abs(x), axes)),
    "ReduceL2": _reduction(lambda x, axes: _norm(x, axes, 2)),
    "ReduceLogSum": _reduction(lambda x, axes: F.log(guarded(total := sum_over(floating(x), axes), total))),
    "ReduceLogSumExp": _reduction(lambda x, axes: LogSumExp(axes)(floating(x)) if axes else x),
    "ReduceMax": _reduction(_extremum(Max)),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(_extremum(Min)),
    "ReduceProd": _reduction(lambda x, axes: F.prod(numeric(x), axes, keepdims=True)),
    "ReduceSum": _reduction(sum_over),
    "ReduceSumSquare": _reduction(lambda x, axes: sum_over(widen(x) * widen(x), axes)),
    "TopK": _top_k,
}
