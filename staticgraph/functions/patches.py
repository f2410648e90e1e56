"""im2col and col2im. They give the same bits on every backend."""

from __future__ import annotations

from typing import Any

from staticgraph.errors import ShapeError
from staticgraph.functions.checks import Operand, PerAxis, check_image, floats, listed, make_window, number, per_axis
from staticgraph.ir.sizes import as_shape, differ
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import expect
from staticgraph.ops.patches import Col2im, Im2col
from staticgraph.ops.shaping import reshape, resized

__all__ = ["col2im", "col2im_nd", "im2col", "im2col_nd"]


def _unfold(where: str, spatial: int | None, x: Operand, pval: float, *options: Any) -> Tensor:
    x = floats(where, x)
    check_image(where, x, spatial)
    return Im2col(make_window(where, x.shape[2:], *options), repr(number(where, "pval", pval)))(x)


def im2col(
    x: Operand,
    ksize: PerAxis,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    cover_all: bool = False,
    dilate: PerAxis = 1,
    *,
    pval: float = 0,
) -> Tensor:
    """The windows of ``(n, c, h, w)``, as ``(n, c*kh*kw, oh, ow)``. Padding reads as ``pval``.

    >>> F.im2col(np.ones((1, 2, 5, 5)), 3, stride=2).shape
    (1, 18, 2, 2)
    """
    col = _unfold("im2col", 2, x, pval, ksize, stride, pad, dilate, cover_all)
    n, c, kh, kw, oh, ow = col.shape
    return reshape(col, (n, c * kh * kw, oh, ow))


def im2col_nd(
    x: Operand,
    ksize: PerAxis,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    pval: float = 0,
    cover_all: bool = False,
    dilate: PerAxis = 1,
) -> Tensor:
    """The windows of ``(n, c, d...)``, as ``(n, c, k..., out...)``. Padding reads as ``pval``.

    >>> run(F.im2col_nd([[[1.0, 2.0, 3.0]]], 2))
    [[[[1.0, 2.0], [2.0, 3.0]]]]
    """
    return _unfold("im2col_nd", None, x, pval, ksize, stride, pad, dilate, cover_all)


def _fold(where: str, col: Tensor, stride: PerAxis, pad: PerAxis, dims: Any, dilate: PerAxis) -> Tensor:
    ndim = col.ndim // 2 - 1
    if ndim < 1 or col.ndim % 2:
        raise ShapeError(f"{where}: got col of shape {col.shape}, expected (n, c, k..., out...)")
    size, kernel = as_shape(listed(dims, ndim), where), col.shape[2 : 2 + ndim]
    if len(size) != ndim:
        raise ShapeError(f"{where}: got dims={dims!r}, expected {ndim} sizes, one for each spatial axis of col")
    return Col2im(make_window(where, size, kernel, stride, pad, dilate, out=col.shape[2 + ndim :]))(col)


def col2im(col: Operand, ksize: PerAxis, stride: PerAxis, pad: PerAxis, dims: Any, dilate: PerAxis = 1) -> Tensor:
    """The transpose of ``im2col``: adds ``(n, c*kh*kw, oh, ow)`` into ``(n, c, *dims)``.

    >>> run(F.col2im(np.ones((1, 4, 1, 2)), 2, 1, 0, (2, 3)))
    [[[[1.0, 2.0, 1.0], [1.0, 2.0, 1.0]]]]
    """
    col = floats("col2im", col)
    kh, kw = per_axis("col2im", "ksize", ksize, 2, 1)
    if col.ndim != 4 or differ(col.shape[1] % (kh * kw), 0):
        raise ShapeError(f"col2im: got col of shape {col.shape}, expected (n, c*{kh}*{kw}, oh, ow)")
    n, depth, oh, ow = col.shape
    channels = depth // (kh * kw)
    col = expect(col, resized(col.shape, 1, channels * kh * kw), f"col2im: for ksize {(kh, kw)}, col")
    return _fold("col2im", reshape(col, (n, channels, kh, kw, oh, ow)), stride, pad, dims, dilate)


def col2im_nd(col: Operand, stride: PerAxis, pad: PerAxis, dims: Any, dilate: PerAxis = 1) -> Tensor:
    """The transpose of ``im2col_nd``: adds ``(n, c, k..., out...)`` into ``(n, c, *dims)``.

    >>> run(F.col2im_nd([[[[1.0, 2.0], [2.0, 3.0]]]], 1, 0, (3,)))
    [[[1.0, 4.0, 3.0]]]
    """
    return _fold("col2im_nd", floats("col2im_nd", col), stride, pad, dims, dilate)
