"""Sorting, and running sums and products."""

from __future__ import annotations

from staticgraph.functions.checks import Operand, one_axis
from staticgraph.ir.dtypes import INT32, INT64, TRAITS, is_float
from staticgraph.ir.sizes import Dim, as_dim
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import NUMBERS, same_dtype
from staticgraph.ops.indexing import take_each
from staticgraph.ops.ordering import Argsort
from staticgraph.ops.recurrence import Accumulate
from staticgraph.ops.shaping import move_axis, reshape

__all__ = ["argsort", "cumprod", "cumsum", "sort", "top_k"]


def _along(name: str, given: Operand, axis: int | None) -> tuple[Tensor, int]:
    (x,) = same_dtype(name, [given], NUMBERS)
    return (reshape(x, (x.size,)), 0) if axis is None else (x, one_axis(name, axis, x.ndim))


def _accumulated(function: str, x: Tensor, axis: int, reverse: bool) -> Tensor:
    """In 64 bits, where a long sum does not drift."""
    return cast(Accumulate(function, axis, bool(reverse))(cast(x, TRAITS[x.dtype].total)), x.dtype)


def cumsum(x: Operand, axis: int | None = None, *, reverse: bool = False) -> Tensor:
    """The running sum along ``axis``, in the shape of x. ``None`` flattens x first.

    >>> run(F.cumsum([1, 2, 3])), run(F.cumsum([1, 2, 3], reverse=True))
    ([1, 3, 6], [6, 5, 3])
    """
    return _accumulated("add", *_along("cumsum", x, axis), reverse)


def cumprod(x: Operand, axis: int | None = None, *, reverse: bool = False) -> Tensor:
    """The running product, with shapes as in ``cumsum``. Its gradient is right beside a zero.

    >>> run(F.cumprod([1, 2, 3]))
    [1, 2, 6]
    """
    return _accumulated("multiply", *_along("cumprod", x, axis), reverse)


def _first(x: Tensor, axis: int, count: Dim, descending: bool) -> tuple[Tensor, Tensor]:
    keys = move_axis(widen(x) if is_float(x.dtype) else cast(x, INT64), axis, x.ndim - 1)
    places = move_axis(Argsort(count, bool(descending))(keys), x.ndim - 1, axis)
    return take_each(x, places, axis), cast(places, INT32)


def sort(x: Operand, axis: int | None = -1, descending: bool = False) -> Tensor:
    """x in order along ``axis``, in its own shape. A NaN is the largest. ``None`` flattens x first.

    >>> run(F.sort([3, 1, 2]))
    [1, 2, 3]
    """
    x, axis = _along("sort", x, axis)
    return _first(x, axis, x.shape[axis], descending)[0]


def argsort(x: Operand, axis: int | None = -1, descending: bool = False) -> Tensor:
    """The int32 indices that ``sort`` takes. Equal elements keep their order.

    >>> run(F.argsort([3, 1, 3], descending=True))
    [0, 2, 1]
    """
    x, axis = _along("argsort", x, axis)
    return _first(x, axis, x.shape[axis], descending)[1]


def top_k(x: Operand, k: Dim, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The ``k`` largest elements along ``axis``, in order, and their int32 indices. Of equal ones the first wins.

    >>> [run(part) for part in F.top_k([1.0, 5.0, 3.0], 2)]
    [[5.0, 3.0], [1, 2]]
    """
    return _first(*_along("top_k", x, axis), as_dim(k, "top_k: k"), largest)
