"""Reductions, running totals and the largest elements."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

import staticgraph.functions as F
from staticgraph.errors import ShapeError
from staticgraph.functions.checks import check_image, one_axis
from staticgraph.importers.onnx.call import Call, Converter, counted, distinct_axes, floating, numeric
from staticgraph.ir.dtypes import BOOL, INT64, DType, is_float
from staticgraph.ir.sizes import below, larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full, sum_over
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import where
from staticgraph.ops.leaves import positions
from staticgraph.ops.recurrence import Recurrence
from staticgraph.ops.reductions import Argmax, Max, Mean, Min, extent
from staticgraph.ops.shaping import Ints, reshape, resized
from staticgraph.ops.slicing import narrow, pad, split
from staticgraph.ops.softmax import LogSumExp

LARGEST_K = 1024
Fold = Callable[[Tensor, Ints], Tensor]  # It keeps the axes, with length 1.


def _limit(dtype: DType, largest: bool) -> float:
    if is_float(dtype):
        return np.inf if largest else -np.inf
    if dtype == BOOL:
        return largest
    return int(np.iinfo(dtype).max if largest else np.iinfo(dtype).min)


def _extremum(op: type[Max | Min]) -> Fold:
    def fold(x: Tensor, axes: Ints) -> Tensor:
        if extent(x, axes) == 0:
            shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
            return full(shape, _limit(x.dtype, op is Min), x.dtype)
        return op(axes)(widen(numeric(x))) if axes else x

    return fold


def root(x: Tensor, p: float) -> Tensor:
    """``x ** (1 / p)``, with a gradient of 0 at 0 as a norm has."""
    if p == 1:
        return x
    zero = F.equal(x, 0)
    safe = where(zero, 1, x)
    return where(zero, 0, F.sqrt(safe) if p == 2 else safe ** (1 / p))


def norm(x: Tensor, axes: Ints, p: float) -> Tensor:
    x = floating(x)
    return root(sum_over(x * x if p == 2 else abs(x) ** p, axes), p)


def product_along(x: Tensor, axis: int) -> Tensor:
    """With no division, so that the gradient is right beside a zero."""
    size = x.shape[axis]
    if not isinstance(size, int):
        longer = pad(floating(x), (0,) * x.ndim, resized(x.shape, axis, size + 1), 1)
        return cast(narrow(_running(longer, axis, multiply=True), axis, size, 1), x.dtype)
    y = None if size else full(resized(x.shape, axis, 1), 1, x.dtype)
    while size:
        if size % 2:
            last = narrow(x, axis, size - 1, 1)
            y = last if y is None else y * last
        size //= 2
        x = F.multiply(*split(x, axis, (size, size)))
    assert y is not None
    return y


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


def _reversed_order(x: Tensor) -> Tensor:
    return -x if is_float(x.dtype) else -1 - x  # The least integer has no negative.


def _arg_extremum(call: Call, x: Tensor) -> Tensor:
    axis, x = call.axis(x.ndim), widen(numeric(x))
    x = _reversed_order(x) if call.node.operator == "ArgMin" else x
    if call.get("select_last_index"):
        index = (x.shape[axis] - 1) - cast(Argmax((axis,))(F.flip(x, axis)), INT64)
    else:
        index = cast(Argmax((axis,))(x), INT64)
    return index if call["keepdims"] else F.squeeze(index, axis)


def _top_k(call: Call, x: Tensor, given: Tensor | None = None) -> list[Tensor]:
    """One pass for each of the k elements, which suits the small k of routers and rankings."""
    axis, wide = call.axis(x.ndim), widen(numeric(x))
    (k,) = counted("k", call.ints("k", given), 1)
    if not 0 <= k <= LARGEST_K or below(x.shape[axis], k):
        raise ShapeError(f"got k={k} for size {x.shape[axis]}, expected 0 to that size, and at most {LARGEST_K}")
    if k == 0:
        return [narrow(x, axis, 0, 0), full(resized(x.shape, axis, 0), 0, INT64)]
    # A named size below k is refused when it is bound.
    wide = expect(wide, resized(x.shape, axis, larger(x.shape[axis], k)), f"TopK: for k={k}, the input")
    wide = expect(wide, x.shape, "TopK: the input")
    keys, place = wide if call.get("largest", 1) else _reversed_order(wide), positions(x.shape, axis)
    left, values, indices = full(x.shape, 1, BOOL), [], []
    for _ in range(k):
        best = Max((axis,))(where(left, keys, _limit(keys.dtype, False)))
        hit = left & (F.equal(keys, best) | F.not_equal(keys, keys))
        indices.append(Min((axis,))(where(hit, place, x.shape[axis])))
        chosen = F.equal(place, indices[-1])
        values.append(sum_over(where(chosen, wide, 0), (axis,)))
        left = left & ~chosen
    return [cast(F.concat(values, axis), x.dtype), F.concat(indices, axis)]


def _running(x: Tensor, axis: int, multiply: bool, reverse: bool = False) -> Tensor:
    """The sum or product of what comes before each element."""
    zeros, ones = full(x.shape, 0, x.dtype), full(x.shape, 1, x.dtype)
    return Recurrence(axis, reverse)(*((x, zeros, ones) if multiply else (ones, x, zeros)))


def _cumulative(call: Call, x: Tensor, given: Tensor) -> Tensor:
    axis = one_axis("axis", counted("axis", call.ints("axis", given), 1)[0], x.ndim)
    if x.size == 0:
        return x
    wide, multiply = floating(x), call.node.operator == "CumProd"
    y = _running(wide, axis, multiply, bool(call["reverse"]))
    return cast(y if call["exclusive"] else y * wide if multiply else y + wide, x.dtype)


CONVERTERS: dict[str, Converter] = {
    "ArgMax": _arg_extremum,
    "ArgMin": _arg_extremum,
    "CumProd": _cumulative,
    "CumSum": _cumulative,
    "GlobalAveragePool": _global_pool(lambda call, x, axes: Mean(axes)(x)),
    "GlobalLpPool": _global_pool(lambda call, x, axes: norm(x, axes, call["p"])),
    "GlobalMaxPool": _global_pool(lambda call, x, axes: Max(axes)(x)),
    "ReduceL1": _reduction(lambda x, axes: sum_over(abs(x), axes)),
    "ReduceL2": _reduction(lambda x, axes: norm(x, axes, 2)),
    "ReduceLogSum": _reduction(lambda x, axes: F.log(sum_over(floating(x), axes))),
    "ReduceLogSumExp": _reduction(lambda x, axes: LogSumExp(axes)(floating(x)) if axes else x),
    "ReduceMax": _reduction(_extremum(Max)),
    "ReduceMean": _reduction(lambda x, axes: Mean(axes)(floating(x)) if axes else x),
    "ReduceMin": _reduction(_extremum(Min)),
    "ReduceProd": _reduction(lambda x, axes: functools.reduce(product_along, axes, widen(x))),
    "ReduceSum": _reduction(sum_over),
    "ReduceSumSquare": _reduction(lambda x, axes: sum_over(widen(x) * widen(x), axes)),
    "TopK": _top_k,
}
