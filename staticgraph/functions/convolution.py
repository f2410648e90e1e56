"""Convolutions, deconvolutions and the convolution with unshared weights."""

from __future__ import annotations

from typing import Any

from staticgraph.errors import ShapeError
from staticgraph.forms.windows import reach
from staticgraph.functions.checks import Operand, PerAxis, check_image, floats, listed, make_window, per_axis, whole
from staticgraph.functions.products import biased, weight
from staticgraph.ir.sizes import as_shape, below, differ
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import Copy, expect, widen
from staticgraph.ops.convolution import Convolution, Deconvolution
from staticgraph.ops.einsum import einsum
from staticgraph.ops.patches import Unfold
from staticgraph.ops.shaping import reshape, resized, transpose
from staticgraph.ops.slicing import Concat, narrow, pad, split

__all__ = [
    "convolution_1d",
    "convolution_2d",
    "convolution_3d",
    "convolution_nd",
    "deconvolution_1d",
    "deconvolution_2d",
    "deconvolution_3d",
    "deconvolution_nd",
    "depthwise_convolution_2d",
    "dilated_convolution_2d",
    "local_convolution_2d",
    "shift",
]


def _operands(where: str, x: Operand, W: Operand, groups: int, spatial: int | None) -> tuple[Tensor, Tensor, int]:
    x = floats(where, x)
    w = weight(where, W, x)
    check_image(where, x, spatial)
    if w.ndim != x.ndim:
        raise ShapeError(f"{where}: got x of {x.shape} and W of {w.shape}, expected equal ranks")
    groups = whole(where, "groups", groups)
    if groups < 1 or differ(w.shape[0] % groups, 0):
        raise ShapeError(f"{where}: got groups={groups} for W of {w.shape}, expected a divisor of {w.shape[0]}")
    return x, expect(w, resized(w.shape, 0, w.shape[0] // groups * groups), f"{where}: W"), groups


def _convolve(
    where: str, spatial: int | None, x: Operand, W: Operand, b: Operand | None, groups: int, *options: Any
) -> Tensor:
    x, w, groups = _operands(where, x, W, groups, spatial)
    what = f"{where}: for W of shape {w.shape} and groups={groups}, x"
    x = expect(x, resized(x.shape, 1, w.shape[1] * groups), what)
    y = Convolution(make_window(where, x.shape[2:], w.shape[2:], *options), groups)(widen(x), w)
    return biased(where, y, b, x, y.shape[1:2], x.ndim - 2)


def convolution_2d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    cover_all: bool = False,
    *,
    dilate: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate x of ``(n, ci, h, w)`` with W of ``(co, ci/groups, kh, kw)``, and add b of ``(co,)``.

    The result is ``(n, co, oh, ow)``, in the dtype of x. ``cover_all`` keeps a last partial window.

    >>> x = sg.input("x", ("batch", 3, 32, 32))
    >>> F.convolution_2d(x, np.ones((8, 3, 3, 3)), stride=2, pad=1).shape
    ('batch', 8, 16, 16)
    """
    return _convolve("convolution_2d", 2, x, W, b, groups, stride, pad, dilate, cover_all)


def convolution_nd(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    cover_all: bool = False,
    dilate: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate x of ``(n, ci, d...)`` with W of ``(co, ci/groups, k...)``, and add b of ``(co,)``.

    The result is ``(n, co, out...)``, in the dtype of x. ``cover_all`` keeps a last partial window.

    >>> run(F.convolution_nd([[[1.0, 2.0, 4.0]]], [[[-1.0, 1.0]]]))
    [[[1.0, 2.0]]]
    """
    return _convolve("convolution_nd", None, x, W, b, groups, stride, pad, dilate, cover_all)


def _deconvolve(
    where: str,
    spatial: int | None,
    x: Operand,
    W: Operand,
    b: Operand | None,
    groups: int,
    stride: PerAxis,
    pad: PerAxis,
    dilate: PerAxis,
    outsize: Any,
) -> Tensor:
    x, w, groups = _operands(where, x, W, groups, spatial)
    x = expect(x, resized(x.shape, 1, w.shape[0]), f"{where}: for W of shape {w.shape}, x")
    ndim, kernel = x.ndim - 2, w.shape[2:]
    stride, dilate = per_axis(where, "stride", stride, ndim, 1), per_axis(where, "dilate", dilate, ndim, 1)
    pad = per_axis(where, "pad", pad, ndim, 0)
    if outsize is None:
        outsize = [span - 2 * p for span, p in zip(reach(x.shape[2:], kernel, stride, dilate), pad, strict=True)]
    size = as_shape(listed(outsize, ndim), where)
    if len(size) != ndim:
        raise ShapeError(f"{where}: got outsize={outsize!r}, expected {ndim} sizes, one for each spatial axis")
    Deconvolution.check_size(where, size)
    window = make_window(f"{where}: outsize", size, kernel, stride, pad, dilate, out=x.shape[2:])
    y = Deconvolution(window, groups, strict=True)(widen(x), w)
    return biased(where, y, b, x, y.shape[1:2], ndim)


def deconvolution_2d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    outsize: Any = None,
    *,
    dilate: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The transposed convolution of x of ``(n, ci, h, w)`` with W of ``(ci, co/groups, kh, kw)``, plus b of ``(co,)``.

    The result is ``(n, co, *outsize)``. ``outsize`` is any size that the convolution maps to ``(h, w)``.

    >>> x = sg.input("x", ("batch", 8, 16, 16))
    >>> F.deconvolution_2d(x, np.ones((8, 3, 3, 3)), stride=2, pad=1, outsize=(32, 31)).shape
    ('batch', 3, 32, 31)
    """
    return _deconvolve("deconvolution_2d", 2, x, W, b, groups, stride, pad, dilate, outsize)


def deconvolution_nd(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    outsize: Any = None,
    dilate: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The transposed convolution of x of ``(n, ci, d...)`` with W of ``(ci, co/groups, k...)``, plus b of ``(co,)``.

    The result is ``(n, co, *outsize)``. ``outsize`` is any size that the convolution maps to ``(d...)``.

    >>> run(F.deconvolution_nd([[[1.0, 10.0]]], [[[1.0, 2.0, 3.0]]], stride=2))
    [[[1.0, 2.0, 13.0, 20.0, 30.0]]]
    """
    return _deconvolve("deconvolution_nd", None, x, W, b, groups, stride, pad, dilate, outsize)


def local_convolution_2d(x: Operand, W: Operand, b: Operand | None = None, stride: PerAxis = 1) -> Tensor:
    """A convolution with its own weights at each position, and no padding.

    x is ``(n, ci, h, w)``, W ``(co, oh, ow, ci, kh, kw)``, b ``(co, oh, ow)`` and the result ``(n, co, oh, ow)``.

    >>> F.local_convolution_2d(np.ones((2, 3, 5, 5)), np.ones((4, 3, 3, 3, 3, 3))).shape
    (2, 4, 3, 3)
    """
    where = "local_convolution_2d"
    x = floats(where, x)
    w = weight(where, W, x)
    check_image(where, x, 2)
    if w.ndim != 6:
        raise ShapeError(f"{where}: got W of shape {w.shape}, expected (co, oh, ow, ci, kh, kw)")
    window = make_window(where, x.shape[2:], w.shape[4:], stride, 0)
    shape = (w.shape[0], *window.out, x.shape[1], *window.kernel)
    fitted = expect(w, shape, f"{where}: for x of shape {x.shape}, W")
    # With the batch innermost, each position is a small matmul that reads its weights where they lie.
    patches = Unfold(window, lead=1)(Copy()(transpose(widen(x), (1, 2, 3, 0))))
    # With the positions outermost, each writes its results, and the gradient of its window, in one run.
    by_position = transpose(patches, (3, 4, 0, 1, 2, 5))
    y = transpose(einsum(fitted, "uijckl", by_position, "ijckln", "ijun"), (3, 2, 0, 1))
    return biased(where, y, b, x, shape[:3])


def convolution_1d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    cover_all: bool = False,
    dilate: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """``convolution_nd`` with one spatial axis.

    >>> F.convolution_1d(np.ones((1, 2, 5)), np.ones((4, 2, 3))).shape
    (1, 4, 3)
    """
    return _convolve("convolution_1d", 1, x, W, b, groups, stride, pad, dilate, cover_all)


def deconvolution_1d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    outsize: Any = None,
    dilate: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """``deconvolution_nd`` with one spatial axis.

    >>> F.deconvolution_1d(np.ones((1, 4, 3)), np.ones((4, 2, 3))).shape
    (1, 2, 5)
    """
    return _deconvolve("deconvolution_1d", 1, x, W, b, groups, stride, pad, dilate, outsize)


def convolution_3d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    cover_all: bool = False,
    dilate: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """``convolution_nd`` with three spatial axes.

    >>> F.convolution_3d(np.ones((1, 2, 5, 5, 5)), np.ones((4, 2, 3, 3, 3))).shape
    (1, 4, 3, 3, 3)
    """
    return _convolve("convolution_3d", 3, x, W, b, groups, stride, pad, dilate, cover_all)


def deconvolution_3d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    outsize: Any = None,
    dilate: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """``deconvolution_nd`` with three spatial axes.

    >>> F.deconvolution_3d(np.ones((1, 4, 3, 3, 3)), np.ones((4, 2, 3, 3, 3))).shape
    (1, 2, 5, 5, 5)
    """
    return _deconvolve("deconvolution_3d", 3, x, W, b, groups, stride, pad, dilate, outsize)


def dilated_convolution_2d(
    x: Operand,
    W: Operand,
    b: Operand | None = None,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    dilate: PerAxis = 1,
    cover_all: bool = False,
) -> Tensor:
    """``convolution_2d`` with ``dilate`` by position.

    >>> F.dilated_convolution_2d(np.ones((1, 2, 7, 7)), np.ones((4, 2, 3, 3)), dilate=2).shape
    (1, 4, 3, 3)
    """
    return _convolve("dilated_convolution_2d", 2, x, W, b, 1, stride, pad, dilate, cover_all)


def depthwise_convolution_2d(
    x: Operand, W: Operand, b: Operand | None = None, stride: PerAxis = 1, pad: PerAxis = 0
) -> Tensor:
    """Each channel convolved by itself, with W of ``(m, c, kh, kw)``. The result has its ``m`` outputs side by side.

    >>> F.depthwise_convolution_2d(np.ones((1, 3, 5, 5)), np.ones((2, 3, 3, 3))).shape
    (1, 6, 3, 3)
    """
    where = "depthwise_convolution_2d"
    x, w, _ = _operands(where, x, W, 1, 2)
    filters = reshape(transpose(w, (1, 0, 2, 3)), (w.shape[0] * w.shape[1], 1, *w.shape[2:]))
    return _convolve(where, 2, x, filters, b, whole(where, "channels", w.shape[1]), stride, pad, 1, False)


def shift(x: Operand, ksize: PerAxis = 3, dilate: PerAxis = 1) -> Tensor:
    """Groups of channels of ``(n, c, h, w)``, each moved by one offset of an odd window. The last group stays.

    >>> run(F.shift([[[[1.0, 2.0]]] * 3], (1, 3)))
    [[[[2.0, 0.0]], [[0.0, 1.0]], [[1.0, 2.0]]]]
    """
    x, (height, width) = floats("shift", x), per_axis("shift", "ksize", ksize, 2, 1)
    check_image("shift", x, 2)
    steps, groups = [whole("shift", "dilate", step) for step in listed(dilate, 2)], height * width
    if groups % 2 == 0 or below(x.shape[1], groups) or len(steps) != 2:
        raise ShapeError(
            f"shift: got ksize={ksize} and dilate={dilate} for shape {x.shape}, "
            "expected an odd window, and a channel for each offset"
        )
    offsets = [((i - height // 2) * steps[0], (j - width // 2) * steps[1]) for i in range(height) for j in range(width)]
    offsets[groups // 2], offsets[-1] = offsets[-1], (0, 0)
    margin = [max(abs(offset[axis]) for offset in offsets) for axis in range(2)]
    padded = pad(x, (0, 0, *margin), (*x.shape[:2], x.shape[2] + 2 * margin[0], x.shape[3] + 2 * margin[1]))
    size = x.shape[1] // groups
    parts = zip(split(padded, 1, [size] * (groups - 1) + [x.shape[1] - size * (groups - 1)]), offsets, strict=True)
    return Concat(1)(
        *(
            narrow(narrow(part, 2, margin[0] - down, x.shape[2]), 3, margin[1] - across, x.shape[3])
            for part, (down, across) in parts
        )
    )
