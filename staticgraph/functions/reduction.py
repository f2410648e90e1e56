"""Sums, means and extremes along axes."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from staticgraph.errors import ArgumentError, ShapeError
from staticgraph.forms.arithmetic import root
from staticgraph.functions.checks import Axes, Operand, floats, fresh, number, one_axis, some_axes, whole, widened
from staticgraph.ir.dtypes import is_float
from staticgraph.ir.sizes import as_shape, larger
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import Reduce, Sum, SumTo, broadcast, full
from staticgraph.ops.cast import cast, expect, widen
from staticgraph.ops.elementwise import NUMBERS, same_dtype, where
from staticgraph.ops.recurrence import Accumulate
from staticgraph.ops.reductions import Argmax, Max, Mean, Min, extent
from staticgraph.ops.shaping import Ints, reshape, resized
from staticgraph.ops.slicing import narrow, pad, split
from staticgraph.ops.softmax import LogSumExp

__all__ = [
    "argmax",
    "argmin",
    "average",
    "batch_l2_norm_squared",
    "logsumexp",
    "max",
    "mean",
    "min",
    "norm",
    "prod",
    "std",
    "sum",
    "sum_to",
    "var",
]

FACTORS = 8  # Each round of a product stores this much less than it reads.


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
    """The maximum over ``axis``, with shapes as in ``sum``. Tied elements share the gradient evenly.

    >>> run(F.max([[1.0, 4.0], [3.0, 2.0]], axis=0))
    [3.0, 4.0]
    """
    return _reduce("max", Max, same_dtype("max", [x], NUMBERS)[0], axis, keepdims)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The minimum over ``axis``, with shapes as in ``sum``. Tied elements share the gradient evenly.

    >>> run(F.min([[1.0, 4.0], [3.0, 2.0]], axis=0))
    [1.0, 2.0]
    """
    return _reduce("min", Min, same_dtype("min", [x], NUMBERS)[0], axis, keepdims)


def argmax(x: Operand, axis: int | None = None) -> Tensor:
    """The int32 index of the first maximum along ``axis``, which leaves the shape. ``None`` flattens x first.

    A NaN counts as the maximum. An axis of more than ``2 ** 31`` elements is refused.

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

    Where all elements are minus infinity, the gradient is 0.

    >>> run(F.logsumexp([1000.0, 0.0]))
    1000.0
    """
    return _reduce("logsumexp", LogSumExp, floats("logsumexp", x), axis, False)


def argmin(x: Operand, axis: int | None = None) -> Tensor:
    """The int32 index of the first minimum, with shapes as in ``argmax``.

    >>> run(F.argmin([3, 1, 1]))
    1
    """
    (x,) = same_dtype("argmin", [x], NUMBERS)
    return argmax(-x if is_float(x.dtype) else -1 - x, axis)  # The least integer has no negative.


def average(x: Operand, axis: Axes = None, weights: Operand | None = None, keepdims: bool = False) -> Tensor:
    """The same as ``mean``.

    >>> run(F.average([1.0, 3.0]))
    2.0
    """
    return mean(x, axis, weights, keepdims)


def var(x: Operand, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The variance over ``axis``, with shapes as in ``sum``. It divides by the count less ``ddof``, as NumPy does.

    >>> run(F.var([1.0, 3.0])), run(F.var([1.0, 3.0], ddof=1))
    (1.0, 2.0)
    """

    def formula(x: Tensor) -> Tensor:
        centred, count = x - mean(x, axis, keepdims=True), extent(x, some_axes("var", axis, x.ndim))
        return sum(centred * centred, axis, keepdims) / larger(count - whole("var", "ddof", ddof), 0)

    return widened("var", formula, x)


def std(x: Operand, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The square root of ``var``. Its gradient at 0 is 0.

    >>> run(F.std([1.0, 5.0]))
    2.0
    """
    return widened("std", lambda x: root(var(x, axis, ddof, keepdims), 2), x)


def norm(x: Operand, p: float = 2, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The p-norm of the elements over ``axis``, with shapes as in ``sum``. Its gradient at 0 is 0.

    >>> run(F.norm([3.0, -4.0]))
    5.0
    """
    if not number("norm", "p", p) > 0:
        raise ArgumentError(f"norm: got p={p}, expected more than 0")
    if p == math.inf:
        return max(abs(floats("norm", x)), axis, keepdims)
    return widened("norm", lambda x: root(sum(x * x if p == 2 else abs(x) ** p, axis, keepdims), p), x)


def batch_l2_norm_squared(x: Operand) -> Tensor:
    """The sum of squares of each sample of ``(n, ...)``, as ``(n,)``.

    >>> run(F.batch_l2_norm_squared([[3.0, 4.0]]))
    [25.0]
    """
    return widened("batch_l2_norm_squared", lambda x: sum(x * x, range(1, x.ndim)), x)


def _product_along(x: Tensor, axis: int) -> Tensor:
    """Of ``FACTORS`` slices at a time, or along a named size by a scan."""
    size = x.shape[axis]
    if not isinstance(size, int):
        longer = pad(x, (0,) * x.ndim, resized(x.shape, axis, size + 1), 1)
        return narrow(Accumulate("multiply", axis)(longer), axis, size, 1)
    y = full(resized(x.shape, axis, 1), 1, x.dtype)
    while size:
        size, rest = divmod(size, FACTORS)
        parts = split(x, axis, [size] * FACTORS + [1] * rest)
        x = functools.reduce(operator.mul, parts[:FACTORS])
        y = functools.reduce(operator.mul, parts[FACTORS:], y)
    return y


def prod(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product over ``axis``, with shapes as in ``sum``. Its gradient is right beside a zero.

    >>> run(F.prod([2, 3, 4]))
    24
    """
    (x,) = same_dtype("prod", [x], NUMBERS)
    axes = some_axes("prod", axis, x.ndim)
    y = fresh(cast(functools.reduce(_product_along, axes, widen(x)), x.dtype), x)
    return y if keepdims else _without(y, axes)


def sum_to(x: Operand, shape: Any) -> Tensor:
    """x summed to a ``shape`` that broadcasts to its own.

    >>> run(F.sum_to([[1, 2], [3, 4]], (2, 1)))
    [[3], [7]]
    """
    (x,), sizes = same_dtype("sum_to", [x], NUMBERS), as_shape(shape, "sum_to")
    # The broadcast is there for its check, which may have to wait for named sizes.
    return SumTo(sizes)(where(True, x, broadcast(full(sizes, 0, x.dtype), x.shape, "sum_to")))
