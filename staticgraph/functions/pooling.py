"""Max and average pooling, and their transposes."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.forms.pooling import average_pool, max_pool, max_pool_offsets, spread_over_windows
from staticgraph.functions.checks import (
    Operand,
    PerAxis,
    at_least,
    check_image,
    floats,
    integers,
    listed,
    make_window,
    per_axis,
)
from staticgraph.ir.dtypes import INT32
from staticgraph.ir.sizes import as_shape, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, expect
from staticgraph.ops.indexing import CheckIndex
from staticgraph.ops.pooling import unpool
from staticgraph.ops.shaping import reshape
from staticgraph.ops.slicing import Concat
from staticgraph.ops.window import Window

__all__ = [
    "average_pooling_1d",
    "average_pooling_2d",
    "average_pooling_3d",
    "average_pooling_nd",
    "max_pooling_1d",
    "max_pooling_2d",
    "max_pooling_3d",
    "max_pooling_nd",
    "spatial_pyramid_pooling_2d",
    "unpooling_1d",
    "unpooling_2d",
    "unpooling_3d",
    "unpooling_nd",
    "upsampling_2d",
]


def _prepare(
    where: str, spatial: int | None, x: Operand, ksize: PerAxis, stride: PerAxis | None, pad: PerAxis, cover_all: bool
) -> tuple[Tensor, Window]:
    x = floats(where, x)
    check_image(where, x, spatial)
    return x, make_window(where, x.shape[2:], ksize, ksize if stride is None else stride, pad, 1, cover_all)


def _maxima(x: Tensor, window: Window, return_indices: bool) -> Tensor | tuple[Tensor, Tensor]:
    y = max_pool(x, window)
    return (y, max_pool_offsets(x, window)) if return_indices else y


def max_pooling_2d(
    x: Operand,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of ``(n, c, h, w)``, as ``(n, c, oh, ow)``. The gradient goes to the first one.

    ``stride=None`` means ``ksize``. ``cover_all``, which keeps a last partial window, is on by default.
    ``return_indices`` adds a second result: the row-major offset of each maximum in its window.

    >>> F.max_pooling_2d(np.ones((1, 3, 7, 8)), 2).shape
    (1, 3, 4, 4)
    """
    return _maxima(*_prepare("max_pooling_2d", 2, x, ksize, stride, pad, cover_all), return_indices)


def max_pooling_nd(
    x: Operand,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of ``(n, c, d...)``, as ``(n, c, out...)``. See ``max_pooling_2d``.

    >>> run(F.max_pooling_nd([[[1.0, 3.0, 2.0]]], 2))
    [[[3.0, 2.0]]]
    """
    return _maxima(*_prepare("max_pooling_nd", None, x, ksize, stride, pad, cover_all), return_indices)


def average_pooling_2d(x: Operand, ksize: PerAxis, stride: PerAxis | None = None, pad: PerAxis = 0) -> Tensor:
    """The mean of each window of ``(n, c, h, w)``, as ``(n, c, oh, ow)``. Padding counts in the divisor.

    >>> run(F.average_pooling_2d([[[[1.0, 2.0], [3.0, 4.0]]]], 2))
    [[[[2.5]]]]
    """
    return average_pool(*_prepare("average_pooling_2d", 2, x, ksize, stride, pad, False), True)


def average_pooling_nd(
    x: Operand, ksize: PerAxis, stride: PerAxis | None = None, pad: PerAxis = 0, pad_value: float | None = 0
) -> Tensor:
    """The mean of each window of ``(n, c, d...)``, as ``(n, c, out...)``. Padding counts unless ``pad_value=None``.

    >>> run(F.average_pooling_nd([[[2.0, 4.0]]], 2, pad=1, pad_value=None))
    [[[2.0, 4.0]]]
    """
    return _averages("average_pooling_nd", None, x, ksize, stride, pad, pad_value)


def _averages(
    where: str,
    spatial: int | None,
    x: Operand,
    ksize: PerAxis,
    stride: PerAxis | None,
    pad: PerAxis,
    pad_value: float | None,
) -> Tensor:
    if pad_value not in (0, None):
        raise ArgumentError(f"{where}: got pad_value={pad_value!r}, expected 0 or None")
    return average_pool(*_prepare(where, spatial, x, ksize, stride, pad, False), pad_value is not None)


def max_pooling_1d(
    x: Operand,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """``max_pooling_nd`` with one spatial axis.

    >>> F.max_pooling_1d(np.ones((1, 1, 4)), 2).shape
    (1, 1, 2)
    """
    return _maxima(*_prepare("max_pooling_1d", 1, x, ksize, stride, pad, cover_all), return_indices)


def average_pooling_1d(
    x: Operand, ksize: PerAxis, stride: PerAxis | None = None, pad: PerAxis = 0, pad_value: float | None = 0
) -> Tensor:
    """``average_pooling_nd`` with one spatial axis.

    >>> F.average_pooling_1d(np.ones((1, 1, 4)), 2).shape
    (1, 1, 2)
    """
    return _averages("average_pooling_1d", 1, x, ksize, stride, pad, pad_value)


def max_pooling_3d(
    x: Operand,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """``max_pooling_nd`` with three spatial axes.

    >>> F.max_pooling_3d(np.ones((1, 1, 4, 4, 4)), 2).shape
    (1, 1, 2, 2, 2)
    """
    return _maxima(*_prepare("max_pooling_3d", 3, x, ksize, stride, pad, cover_all), return_indices)


def average_pooling_3d(
    x: Operand, ksize: PerAxis, stride: PerAxis | None = None, pad: PerAxis = 0, pad_value: float | None = 0
) -> Tensor:
    """``average_pooling_nd`` with three spatial axes.

    >>> F.average_pooling_3d(np.ones((1, 1, 4, 4, 4)), 2).shape
    (1, 1, 2, 2, 2)
    """
    return _averages("average_pooling_3d", 3, x, ksize, stride, pad, pad_value)


def spatial_pyramid_pooling_2d(x: Operand, pyramid_height: int, pooling: str = "max") -> Tensor:
    """The maxima over grids of 1, 2, 4... bins a side, as ``(n, c * bins, 1, 1)``. The image needs a fixed size.

    >>> F.spatial_pyramid_pooling_2d(np.ones((1, 3, 9, 8)), 3).shape
    (1, 63, 1, 1)
    """
    where = "spatial_pyramid_pooling_2d"
    x, levels = floats(where, x), []
    check_image(where, x, 2)
    if pooling != "max":
        raise ArgumentError(f"{where}: got pooling={pooling!r}, expected 'max'")
    size = np.array(per_axis(where, "an image of size", x.shape[2:], 2, 1))
    for level in range(at_least(where, "pyramid_height", pyramid_height, 1)):
        ksize = -(-size // 2**level)
        y = max_pooling_2d(x, ksize.tolist(), pad=((ksize * 2**level - size) // 2).tolist())
        levels.append(reshape(y, (x.shape[0], product(y.shape[1:]), 1, 1)))
    return Concat(1)(*levels)


def _spread(
    where: str,
    spatial: int | None,
    x: Operand,
    ksize: PerAxis,
    stride: PerAxis | None,
    pad: PerAxis,
    outsize: Any,
    cover_all: bool,
) -> tuple[Tensor, Window]:
    """x, and the windows that pool to its size."""
    x = floats(where, x)
    check_image(where, x, spatial)
    ndim, stride = x.ndim - 2, ksize if stride is None else stride
    if outsize is None:
        kernel, steps = per_axis(where, "ksize", ksize, ndim, 1), per_axis(where, "stride", stride, ndim, 1)
        each = zip(x.shape[2:], kernel, steps, per_axis(where, "pad", pad, ndim, 0), strict=True)
        outsize = [s * (d - 1) + k - 2 * p - (s - 1) * bool(cover_all) for d, k, s, p in each]
    size = as_shape(listed(outsize, ndim), where)
    if len(size) != ndim:
        raise ShapeError(f"{where}: got outsize={outsize!r}, expected {ndim} sizes, one for each spatial axis")
    return x, make_window(f"{where}: outsize", size, ksize, stride, pad, out=x.shape[2:])


def unpooling_nd(
    x: Operand,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: Any = None,
    cover_all: bool = True,
) -> Tensor:
    """Each element of ``(n, c, d...)`` added to all of its window, as ``(n, c, *outsize)``.

    By default that is the least size that pools to x, so plain upsampling needs ``cover_all=False``.

    >>> run(F.unpooling_nd([[[1.0, 2.0]]], 2, cover_all=False))
    [[[1.0, 1.0, 2.0, 2.0]]]
    """
    return spread_over_windows(*_spread("unpooling_nd", None, x, ksize, stride, pad, outsize, cover_all))


def unpooling_1d(
    x: Operand,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: Any = None,
    cover_all: bool = True,
) -> Tensor:
    """``unpooling_nd`` with one spatial axis.

    >>> F.unpooling_1d(np.ones((1, 1, 2)), 2, cover_all=False).shape
    (1, 1, 4)
    """
    return spread_over_windows(*_spread("unpooling_1d", 1, x, ksize, stride, pad, outsize, cover_all))


def unpooling_2d(
    x: Operand,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: Any = None,
    cover_all: bool = True,
) -> Tensor:
    """``unpooling_nd`` with two spatial axes.

    >>> F.unpooling_2d(np.ones((1, 1, 2, 2)), 2, cover_all=False).shape
    (1, 1, 4, 4)
    """
    return spread_over_windows(*_spread("unpooling_2d", 2, x, ksize, stride, pad, outsize, cover_all))


def unpooling_3d(
    x: Operand,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: Any = None,
    cover_all: bool = True,
) -> Tensor:
    """``unpooling_nd`` with three spatial axes.

    >>> F.unpooling_3d(np.ones((1, 1, 2, 2, 2)), 2, cover_all=False).shape
    (1, 1, 4, 4, 4)
    """
    return spread_over_windows(*_spread("unpooling_3d", 3, x, ksize, stride, pad, outsize, cover_all))


def upsampling_2d(
    x: Operand,
    indexes: Operand,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: Any = None,
    cover_all: bool = True,
) -> Tensor:
    """Like ``unpooling_2d``, but each element goes only to the offset that ``max_pooling_2d`` gave as its index.

    >>> run(F.upsampling_2d([[[[5.0]]]], [[[[2]]]], 2, cover_all=False))
    [[[[0.0, 0.0], [5.0, 0.0]]]]
    """
    where = "upsampling_2d"
    x, window = _spread(where, 2, x, ksize, stride, pad, outsize, cover_all)
    offsets = expect(integers(where, indexes, "indexes"), x.shape, f"{where}: indexes")
    return unpool(window, x, cast(CheckIndex(-1, window.taps, f"{where}: index")(offsets), INT32))
