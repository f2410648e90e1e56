"""Max and average pooling."""

from __future__ import annotations

from staticgraph.errors import ArgumentError
from staticgraph.functions.checks import Operand, PerAxis, check_image, floats, make_window
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.pooling import MaxPooling, SumPooling
from staticgraph.ops.window import Window

__all__ = ["average_pooling_2d", "average_pooling_nd", "max_pooling_2d", "max_pooling_nd"]


def _prepare(
    where: str, spatial: int | None, x: Operand, ksize: PerAxis, stride: PerAxis | None, pad: PerAxis, cover_all: bool
) -> tuple[Tensor, Window]:
    x = floats(where, x)
    check_image(where, x, spatial)
    return x, make_window(where, x.shape[2:], ksize, ksize if stride is None else stride, pad, 1, cover_all)


def max_pooling_2d(
    x: Operand, ksize: PerAxis, stride: PerAxis | None = None, pad: PerAxis = 0, cover_all: bool = True
) -> Tensor:
    """The maximum of each window of ``(n, c, h, w)``, as ``(n, c, oh, ow)``. The gradient goes to the first one.

    ``stride=None`` means ``ksize``. ``cover_all``, which keeps a last partial window, is on by default.

    >>> F.max_pooling_2d(np.ones((1, 3, 7, 8)), 2).shape
    (1, 3, 4, 4)
    """
    x, window = _prepare("max_pooling_2d", 2, x, ksize, stride, pad, cover_all)
    return MaxPooling(window)(x)


def max_pooling_nd(
    x: Operand, ksize: PerAxis, stride: PerAxis | None = None, pad: PerAxis = 0, cover_all: bool = True
) -> Tensor:
    """The maximum of each window of ``(n, c, d...)``, as ``(n, c, out...)``. See ``max_pooling_2d``.

    >>> run(F.max_pooling_nd([[[1.0, 3.0, 2.0]]], 2))
    [[[3.0, 2.0]]]
    """
    x, window = _prepare("max_pooling_nd", None, x, ksize, stride, pad, cover_all)
    return MaxPooling(window)(x)


def average_over(x: Tensor, window: Window, count_padding: bool) -> Tensor:
    wide, pool = widen(x), SumPooling(window)
    count = window.taps if count_padding else pool(full((1, 1, *window.size), 1, wide.dtype))
    return cast(pool(wide) / count, x.dtype)


def average_pooling_2d(x: Operand, ksize: PerAxis, stride: PerAxis | None = None, pad: PerAxis = 0) -> Tensor:
    """The mean of each window of ``(n, c, h, w)``, as ``(n, c, oh, ow)``. Padding counts in the divisor.

    >>> run(F.average_pooling_2d([[[[1.0, 2.0], [3.0, 4.0]]]], 2))
    [[[[2.5]]]]
    """
    return average_over(*_prepare("average_pooling_2d", 2, x, ksize, stride, pad, False), True)


def average_pooling_nd(
    x: Operand, ksize: PerAxis, stride: PerAxis | None = None, pad: PerAxis = 0, pad_value: float | None = 0
) -> Tensor:
    """The mean of each window of ``(n, c, d...)``, as ``(n, c, out...)``. Padding counts unless ``pad_value=None``.

    >>> run(F.average_pooling_nd([[[2.0, 4.0]]], 2, pad=1, pad_value=None))
    [[[2.0, 4.0]]]
    """
    if pad_value not in (0, None):
        raise ArgumentError(f"average_pooling_nd: got pad_value={pad_value!r}, expected 0 or None")
    return average_over(*_prepare("average_pooling_nd", None, x, ksize, stride, pad, False), pad_value is not None)
