"""Convolution, pooling and resampling."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, cast

import staticgraph.functions as F
from staticgraph.forms import pooling
from staticgraph.forms.resizing import Stretch, interpolate_as_pytorch, repeat_each, take_nearest
from staticgraph.forms.windows import sliding, transposed_convolution
from staticgraph.functions.products import biased, weight
from staticgraph.importers.torch.operators.table import Call, add_rows, converts, require
from staticgraph.ir.dtypes import FLOAT32, INT64
from staticgraph.ir.sizes import Shape, product, row_major
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import widen
from staticgraph.ops.leaves import Iota, SizeValue
from staticgraph.ops.shaping import Ints, reshape
from staticgraph.ops.window import Window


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
    window = Window(call.shape[2:], cast(Ints, w.shape[2:]), stride, pad, pad, dilate, x.shape[2:])
    y = transposed_convolution(widen(x), weight("deconvolution", w, x), window, groups)
    return biased("deconvolution", y, b, x, y.shape[1:2], x.ndim - 2)


def _pooling(ndim: int, formula: Callable[..., Sequence[Tensor]]) -> Callable[..., list[Tensor]]:
    """The formula gets an image with a batch."""

    def convert(call: Call, x: Tensor, *options: Any) -> list[Tensor]:
        return [reshape(y, call.shape) for y in formula(x if x.ndim == ndim + 2 else x[None], *options)]

    return convert


def _window(size: Shape, kernel: Any, stride: Any, pad: Any, dilate: Any, ceil: bool) -> Window:
    kernel, stride, pad, dilate = (_each(values, len(size)) for values in (kernel, stride or kernel, pad, dilate))
    return sliding(size, kernel, stride, pad, pad, dilate, "ceil" if ceil else "floor")


def _max(x: Tensor, *options: Any) -> list[Tensor]:
    require(x.dtype != INT64, "int64")
    window = _window(x.shape[2:], *options)
    return [pooling.max_pool(x, window), pooling.max_pool_indices(x, window, row_major(window.size))]


def _average(
    x: Tensor, kernel: Any, stride: Any, pad: Any, ceil: bool, counts_pad: bool, divisor: Any = None
) -> list[Tensor]:
    window = _window(x.shape[2:], kernel, stride, pad, [1], ceil)
    return [pooling.sum_pool(x, window) / divisor if divisor else pooling.average_pool(x, window, counts_pad)]


def _adaptive_average(x: Tensor, out: Sequence[int]) -> list[Tensor]:
    return [pooling.adaptive_average_pool(x, out)]


def _nearest(shift: float, call: Call, x: Tensor, size: Any, scales: Any) -> Tensor:
    for axis, new in enumerate(call.shape[2:], 2):
        old, scale = x.shape[axis], scales and scales[axis - 2]
        if isinstance(factor := new // old, int) and factor * old == new and scale in (None, factor):
            x = repeat_each(x, axis, factor)
        else:  # In float32, as PyTorch rounds it.
            step = 1 / scale if scale else SizeValue(old, FLOAT32)() / new
            x = take_nearest(x, axis, (Iota((new,), FLOAT32)() + shift) * step)
    return x


def _interpolated(mode: str, antialias: bool, call: Call, x: Tensor, size: Any, corners: bool, scales: Any) -> Tensor:
    require(not (corners and antialias), "antialias with align_corners")
    if corners or scales is None:
        return F.resize(x, call.shape[2:], mode, corners, antialias)
    for axis, (new, scale) in enumerate(zip(call.shape[2:], scales, strict=True), 2):
        if new != x.shape[axis] or (mode == "cubic" and not antialias):
            fraction = Fraction(scale).limit_denominator(2**52).as_integer_ratio()
            stretch = Stretch(axis, x.shape[axis], new, fraction, "half_pixel")
            x = interpolate_as_pytorch(widen(x), stretch, mode, antialias)
    return x


def _interpolating(mode: str, antialias: bool = False) -> Callable[..., Tensor]:
    return functools.partial(_interpolated, mode, antialias)


@converts("grid_sampler_2d grid_sampler_3d")
def _grid_sample(call: Call, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    return F.grid_sample(
        x, grid, ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding], corners
    )


@converts("col2im")
def _col2im(call: Call, x: Tensor, size: Any, kernel: Any, dilate: Any, pad: Any, stride: Any) -> Tensor:
    out = _window(tuple(size), kernel, stride, pad, dilate, ceil=False).out
    col = reshape(x, (product(x.shape[:-2]), x.shape[-2], *out))
    return reshape(F.col2im(col, tuple(kernel), tuple(stride), tuple(pad), tuple(size), tuple(dilate)), call.shape)


for _n in (1, 2, 3):
    add_rows(
        {
            f"max_pool{_n}d max_pool{_n}d_with_indices": _max,
            f"avg_pool{_n}d": _average,
            f"adaptive_avg_pool{_n}d": _adaptive_average,
            f"adaptive_max_pool{_n}d": pooling.adaptive_max_pool,
        },
        functools.partial(_pooling, _n),
    )
    converts(f"upsample_nearest{_n}d.vec")(functools.partial(_nearest, 0))
    converts(f"_upsample_nearest_exact{_n}d.vec")(functools.partial(_nearest, 0.5))
for _n in (2, 3):
    converts(f"_adaptive_avg_pool{_n}d")(_pooling(_n, _adaptive_average))
add_rows(
    {
        "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec": _interpolating("linear"),
        "upsample_bicubic2d.vec": _interpolating("cubic"),
        "_upsample_bilinear2d_aa.vec": _interpolating("linear", antialias=True),
        "_upsample_bicubic2d_aa.vec": _interpolating("cubic", antialias=True),
    }
)
