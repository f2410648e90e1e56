"""Reductions, scans, sorting and products."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import staticgraph.functions as F
from staticgraph.forms.arithmetic import root
from staticgraph.forms.integers import multilinear
from staticgraph.importers.torch.operators.table import Call, add_rows, converts, in_dtype, working
from staticgraph.ir.dtypes import BOOL
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.reductions import extent
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import narrow


def _axes(x: Tensor, dims: Any) -> tuple[int, ...]:
    """No axes at all mean every one, and a scalar takes axis 0."""
    given = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(sorted({dim % x.ndim for dim in given})) if x.ndim else ()


def _reducing(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(call: Call, x: Tensor, dims: Any = None, *rest: Any) -> Tensor:
        x = call.promoted(x)
        return reshape(formula(x, _axes(x, dims if isinstance(dims, int | list) else None)), call.shape)

    return convert


def _along_one_axis(formula: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    def convert(call: Call, x: Tensor, dim: int | None, *rest: Any) -> list[Tensor]:
        x = cast(x, working(x.dtype))
        made = formula(call, *((x, dim % x.ndim) if dim is not None and x.ndim else (reshape(x, (x.size,)), 0)), *rest)
        return [reshape(y, call.shape) for y in (made if isinstance(made, tuple) else [made])]

    return convert


def _place(find: Callable[..., Tensor], x: Tensor, axis: int) -> Tensor:
    return F.expand_dims(find(x, axis), axis)


def _picked(x: Tensor, index: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    return F.take_along_axis(x, index, axis), index


def _ranked(x: Tensor, axis: int, start: Any, count: Any, descending: bool = False) -> tuple[Tensor, Tensor]:
    values, index = F.top_k(x, start + count, axis, descending)
    return narrow(values, axis, start, count), narrow(index, axis, start, count)


def _running_sum(call: Call, x: Tensor, axis: int, dtype: Any) -> Tensor:
    return F.cumsum(call.promoted(x), axis)


@converts("var.correction var_mean.correction")
def _moments(call: Call, x: Tensor, dims: Any, correction: float | None, keepdim: bool) -> list[Tensor]:
    x, axes = widen(x), _axes(x, dims)
    count, mean = in_dtype(extent(x, axes), widen(x).dtype), F.mean(x, axes, keepdims=True)
    spread = F.sum(F.square(x - mean), axes) / F.maximum(count - (1 if correction is None else correction), 0)
    return [reshape(y, call.shape) for y in (spread, mean)]


@converts("std.correction std_mean.correction")
def _deviation(call: Call, *args: Any) -> list[Tensor]:
    spread, mean = _moments(call, *args)
    return [root(spread, 2), mean]


@converts("linalg_vector_norm")
def _norm(call: Call, x: Tensor, order: float, dims: Any, *rest: Any) -> Tensor:
    x, axes = call.promoted(x), _axes(x, dims)
    if order == 0 or math.isinf(order):
        y = (F.max if order > 0 else F.min)(abs(x), axes) if order else F.sum(cast(F.not_equal(x, 0), x.dtype), axes)
    else:
        y = F.norm(x, order, axes) if order >= 1 else F.sum(abs(x) ** order, axes) ** (1 / order)
    return reshape(y, call.shape)


@converts("_cdist_forward")
def _distances(call: Call, a: Tensor, b: Tensor, order: float, mode: Any) -> Tensor:
    return _norm(call, a[..., :, None, :] - b[..., None, :, :], order, -1)


@converts("mm bmm matmul mv dot")
def _product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return multilinear(F.matmul, a, b)


@converts("addmm")
def _add_product(call: Call, c: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    y = _product(call, a, b)
    y = y if alpha == 1 else y * in_dtype(alpha, y.dtype)
    return y if beta == 0 else y + (cast(c, y.dtype) if beta == 1 else cast(c, y.dtype) * in_dtype(beta, y.dtype))


def _bilinear(call: Call, a: Tensor, b: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    y = F.einsum("...i,oij,...j->...o", a, w, b)
    return y if bias is None else y + bias


@_along_one_axis
def _median(call: Call, x: Tensor, axis: int, keep: bool) -> tuple[Tensor, Tensor]:
    """A NaN wins."""
    middle, is_nan = _ranked(x, axis, (x.shape[axis] - 1) // 2, 1)[1], F.not_equal(x, x)
    return _picked(x, F.where(F.any(is_nan, axis, keepdims=True), _place(F.argmax, x, axis), middle), axis)


@converts("any.dims")
def _over_listed_axes(call: Call, x: Tensor, dims: Any, keepdim: bool) -> Tensor:
    return reshape(F.any(cast(x, BOOL), () if dims == [] else _axes(x, dims)), call.shape)


add_rows(
    {
        "sum sum.dim_IntList": F.sum,
        "mean mean.dim": F.mean,
        "prod prod.dim_int": F.prod,
        "amax max": F.max,
        "amin min": F.min,
        "logsumexp": F.logsumexp,
    },
    _reducing,
)
add_rows(
    {
        "max.dim": lambda call, x, axis, keep: _picked(x, _place(F.argmax, x, axis), axis),
        "min.dim": lambda call, x, axis, keep: _picked(x, _place(F.argmin, x, axis), axis),
        "argmax": lambda call, x, axis, keep: F.argmax(x, axis),
        "argmin": lambda call, x, axis, keep: F.argmin(x, axis),
        "cumsum": _running_sum,
        "cumprod": lambda call, x, axis, dtype: F.cumprod(call.promoted(x), axis),
        "sort": lambda call, x, axis, descending: _picked(x, F.argsort(x, axis, descending), axis),
        "_softmax": lambda call, x, axis, widens: F.softmax(x, axis),
        "_log_softmax": lambda call, x, axis, widens: F.log_softmax(x, axis),
    },
    _along_one_axis,
)
_sorted_part = _along_one_axis(lambda call, *args: _ranked(*args))
add_rows(
    {
        "any any.dim": lambda call, x, dim=None, keep=False: _over_listed_axes(call, x, dim, keep),
        "sort.stable": lambda call, x, stable, dim, down: _sorted_part(
            call, x, dim, 0, x.shape[dim] if x.ndim else 1, down
        ),
        "topk": lambda call, x, k, dim, largest, ordered: _sorted_part(call, x, dim, 0, k if x.ndim else 1, largest),
        "kthvalue": lambda call, x, k, dim, keep: _sorted_part(call, x, dim, k - 1, 1),
        "median.dim": _median,
        "addbmm": lambda call, c, a, b, beta, alpha: _add_product(
            call, c, F.concat(list(a), 1), F.concat(list(b), 0), beta, alpha
        ),
        "bilinear": _bilinear,
    }
)
