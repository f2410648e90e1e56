"""Sums, means and extremes along axes."""

from __future__ import annotations

from staticgraph.errors import ShapeError
from staticgraph.functions.checks import Axes, Operand, floats, fresh, one_axis, some_axes
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import Reduce, Sum
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import NUMBERS, same_dtype
from staticgraph.ops.reductions import Argmax, Max, Mean, Min
from staticgraph.ops.shaping import Ints, reshape, resized
from staticgraph.ops.softmax import LogSumExp

__all__ = ["argmax", "logsumexp", "max", "mean", "min", "sum"]


def _without(y: Tensor, axes: Ints) -> Tensor:
    return reshape(y, [size for axis, size in enumerate(y.shape) if axis not in axes])


def _reduce(where: str, op: type[Reduce], x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = some_axes(where, axis, x.ndim)
    y = cast(op(axes)(widen(x)), x.dtype) if axes else fresh(x, x)
    return y if keepdims else _without(y, axes)


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over ``axis``: an int, a tuple, or ``None`` for all. Integers keep their dtype.

    Those axes leave the shape, or with ``keepdims`` have length 1.

    >>> run(F.sum([[1, 2], [3, 4]], axis=-1))
    [3, 7]
    """
    return _reduce("sum", Sum, same_dtype("sum", [x], NUMBERS)[0], axis, keepdims)


def mean(x: Operand, axis: Axes = None, weights: Operand | None = None, keepdims: bool = False) -> Tensor:
    """The mean over ``axis``, with shapes as in ``sum``. ``weights`` is a vector along one int ``axis``.

    >>> run(F.mean([[0.0, 4.0]], axis=1, weights=[1.0, 3.0]))
    [3.0]
    """
    if weights is None:
        return _reduce("mean", Mean, floats("mean", x), axis, keepdims)
    x, weights = same_dtype("mean", (x, weights))
    if axis is None and x.ndim != 1:
        raise ShapeError(f"mean: got weights and no axis for shape {x.shape}, expected one int axis")
    along = one_axis("mean", 0 if axis is None else axis, x.ndim)
    vector = widen(expect(weights, (x.shape[along],), "mean: weights"))
    weighted = widen(x) * reshape(vector, resized((1,) * x.ndim, along, x.shape[along]))
    return cast(sum(weighted, along, keepdims) / sum(vector), x.dtype)


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The maximum over ``axis``, with shapes as in ``sum``. Every tied element gets the whole gradient.

    >>> run(F.max([[1.0, 4.0], [3.0, 2.0]], axis=0))
    [3.0, 4.0]
    """
    return _reduce("max", Max, same_dtype("max", [x], NUMBERS)[0], axis, keepdims)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The minimum over ``axis``, with shapes as in ``sum``. Every tied element gets the whole gradient.

    >>> run(F.min([[1.0, 4.0], [3.0, 2.0]], axis=0))
    [1.0, 2.0]
    """
    return _reduce("min", Min, same_dtype("min", [x], NUMBERS)[0], axis, keepdims)


def argmax(x: Operand, axis: int | None = None) -> Tensor:
    """The int32 index of the first maximum along ``axis``, which leaves the shape. ``None`` flattens x first.

    >>> run(F.argmax([[1.0, 4.0, 4.0]], axis=1))
    [1]
    """
    (x,) = same_dtype("argmax", [x], NUMBERS)
    if axis is None:
        x, axis = reshape(x, (x.size,)), 0
    axes = (one_axis("argmax", axis, x.ndim),)
    return _without(Argmax(axes)(widen(x)), axes)


def logsumexp(x: Operand, axis: Axes = None) -> Tensor:
    """``log(sum(exp(x)))`` over ``axis``, which leaves the shape, without overflow.

    >>> run(F.logsumexp([1000.0, 0.0]))
    1000.0
    """
    return _reduce("logsumexp", LogSumExp, floats("logsumexp", x), axis, False)
