"""Convolution, pooling and resampling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import staticgraph.functions as F
from staticgraph.functions.checks import floats, make_window
from staticgraph.functions.sampling import interpolate
from staticgraph.importers.torch.operators.shapes import on_axis
from staticgraph.importers.torch.operators.table import Call, add_rows, converts
from staticgraph.ir.dtypes import FLOAT64, INT64
from staticgraph.ir.sizes import Shape, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, full
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.leaves import Iota
from staticgraph.ops.pooling import MaxPooling
from staticgraph.ops.shaping import Ints, reshape


def _each(values: Sequence[int], ndim: int) -> Ints:
    return tuple(values) * (ndim // len(values))


@converts("convolution")
def _convolution(
    call: Call,
    x: Tensor,
    w: Tensor,
    b: Any,
    stride: Any,
    pad: Any,
    dilate: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Tensor:
    stride, pad, dilate = (_each(values, x.ndim - 2) for values in (stride, pad, dilate))
    if not transposed:
        return F.convolution_nd(x, w, b, stride, pad, False, dilate, groups)
    if all(more < step for more, step in zip(_each(extra, x.ndim - 2), stride, strict=True)):
        return F.deconvolution_nd(x, w, b, stride, pad, call.shape[2:], dilate, groups)
    whole = F.pad(
        F.deconvolution_nd(x, w, None, stride, 0, None, dilate, groups), [(0, 0)] * 2 + [(0, max(extra))] * len(pad)
    )
    y = whole[(..., *(slice(start, start + size) for start, size in zip(pad, call.shape[2:], strict=True)))]
    return y if b is None else F.bias(y, b)


def _pooling(ndim: int, formula: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    """The formula gets an image with a batch, and the size of the result."""

    def convert(call: Call, x: Tensor, *options: Any) -> list[Tensor]:
        size = call.shape[-ndim:]
        results = formula(x if x.ndim == ndim + 2 else x[None], size, *options)
        own = (
            y if y.shape[2:] == size else y[(..., *map(slice, size))] for y in results
        )  # Not a window of padding alone.
        return [reshape(y, call.shape) for y in own]

    return convert


def _window(size: Shape, *options: Sequence[int]) -> list[Ints]:
    return [_each(values or options[0], len(size)) for values in options]


def _patches(x: Tensor, kernel: Ints, stride: Ints, pad: Ints, fill: float, ceil: bool, dilate: Any = 1) -> Tensor:
    col = F.im2col_nd(x, kernel, stride, pad, fill, ceil, dilate)
    return reshape(col, (*x.shape[:2], product(kernel), *col.shape[2 + len(kernel) :]))


def _max_with_indices(x: Tensor, size: Shape, *options: Any) -> list[Tensor]:
    kernel, stride, pad, dilate = _window(size, *options[:4])
    places = Iota((1, 1, *x.shape[2:]), FLOAT64)()
    col, where = (
        _patches(own, kernel, stride, pad, fill, options[4], dilate) for own, fill in ((x, -math.inf), (places, -1))
    )
    is_best = (F.equal(col, F.max(col, 2, keepdims=True)) | F.isnan(col)) & (where >= 0)
    best = F.argmax(cast(is_best, col.dtype), 2)[:, :, None]
    return [F.take_along_axis(own, best, 2)[:, :, 0] for own in (col, where)]


def _max(x: Tensor, size: Shape, *options: Any) -> list[Tensor]:
    kernel, stride, pad, dilate = _window(size, *options[:4])
    window = make_window("max_pool", x.shape[2:], kernel, stride, pad, dilate, cover_all=options[4])
    return [MaxPooling(window)(floats("max_pool", x))]


def _average(
    x: Tensor, size: Shape, kernel: Any, stride: Any, pad: Any, ceil: bool, counts_pad: bool, divisor: Any = None
) -> list[Tensor]:
    kernel, stride, pad = _window(size, kernel, stride, pad)
    if not ceil and divisor is None:
        return [F.average_pooling_nd(x, kernel, stride, pad, 0 if counts_pad else None)]
    counted = F.pad(
        full((1, 1, *x.shape[2:]), 1, x.dtype), [(0, 0)] * 2 + [(p, p) for p in pad], "constant", counts_pad
    )
    count = F.maximum(F.sum(_patches(counted, kernel, stride, (0,) * len(pad), 0, ceil), 2), 1)
    return [F.sum(_patches(x, kernel, stride, pad, 0, ceil), 2) / (divisor or count)]


def _bins(x: Tensor, axis: int, count: Any) -> list[Tensor]:
    size = x.shape[axis]
    return [on_axis(x, axis, slice(i * size // count, -(-(i + 1) * size // count))) for i in range(count)]


def _adaptive_average(x: Tensor, size: Shape, given: Any) -> list[Tensor]:
    if set(size) == {1}:
        return [F.mean(x, range(2, x.ndim), keepdims=True)]
    if all(old % new == 0 for old, new in zip(x.shape[2:], size, strict=True)):
        return [F.average_pooling_nd(x, tuple(old // new for old, new in zip(x.shape[2:], size, strict=True)))]
    for axis, count in enumerate(size, 2):
        x = F.stack([F.mean(part, axis) for part in _bins(x, axis, count)], axis)
    return [x]


def _adaptive_max(x: Tensor, size: Shape, given: Any) -> list[Tensor]:
    both = [x, broadcast(Iota(x.shape[2:], INT64)(), x.shape)]
    for axis, count in reversed(list(enumerate(size, 2))):
        best = [F.expand_dims(F.argmax(part, axis), axis) for part in _bins(both[0], axis, count)]
        pairs = (zip(_bins(own, axis, count), best, strict=True) for own in both)
        both = [F.concat([F.take_along_axis(part, index, axis) for part, index in own], axis) for own in pairs]
    return both


def _nearest(shift: float, call: Call, x: Tensor, size: Any, scales: Any) -> Tensor:
    for axis, new in enumerate(call.shape[2:], 2):
        old, scale = x.shape[axis], scales and scales[axis - 2]
        if isinstance(factor := new // old, int) and factor * old == new and scale in (None, factor):
            x = F.repeat(x, factor, axis)
        else:  # In float32, as PyTorch rounds it.
            step = np.float32(1 / scale) if scale else np.float32(int(old)) / np.float32(int(new))
            x = on_axis(x, axis, np.minimum(((np.arange(new, dtype="float32") + shift) * step).astype(int), old - 1))
    return x


def _interpolated(cubic: float | None, call: Call, x: Tensor, size: Any, corners: bool, scales: Any) -> Tensor:
    if corners or scales is None:
        return F.resize(x, call.shape[2:], "linear" if cubic is None else "cubic", corners)
    for axis, (new, scale) in enumerate(zip(call.shape[2:], scales, strict=True), 2):
        if cubic is not None or new != x.shape[axis]:
            x = interpolate(widen(x), axis, (Iota((new,), FLOAT64)() + 0.5) / scale - 0.5, cubic)
    return x


@converts("grid_sampler_2d grid_sampler_3d")
def _grid_sample(call: Call, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    return F.grid_sample(
        x, grid, ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding], corners
    )


@converts("col2im")
def _col2im(call: Call, x: Tensor, size: Any, kernel: Any, dilate: Any, pad: Any, stride: Any) -> Tensor:
    out = [
        (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, d, p, s in zip(size, kernel, dilate, pad, stride, strict=True)
    ]
    col = reshape(x, (product(x.shape[:-2]), x.shape[-2], *out))
    return reshape(F.col2im(col, tuple(kernel), tuple(stride), tuple(pad), tuple(size), tuple(dilate)), call.shape)


for _n in (1, 2, 3):
    add_rows(
        {
            f"max_pool{_n}d": _max,
            f"max_pool{_n}d_with_indices": _max_with_indices,
            f"avg_pool{_n}d": _average,
            f"adaptive_avg_pool{_n}d _adaptive_avg_pool{_n}d": _adaptive_average,
            f"adaptive_max_pool{_n}d": _adaptive_max,
        },
        functools.partial(_pooling, _n),
    )
    converts(f"upsample_nearest{_n}d.vec")(functools.partial(_nearest, 0))
    converts(f"_upsample_nearest_exact{_n}d.vec")(functools.partial(_nearest, 0.5))
converts("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(
    functools.partial(_interpolated, None)
)
converts("upsample_bicubic2d.vec")(functools.partial(_interpolated, -0.75))
