"""Determinants, inverses and factors of small matrices. Each is an ``sg.scan`` over the columns."""

from __future__ import annotations

import math

from staticgraph.errors import ShapeError
from staticgraph.functions import reduction
from staticgraph.functions.checks import Operand, floats, widened
from staticgraph.functions.control import scan
from staticgraph.functions.products import matmul
from staticgraph.ir.dtypes import BOOL, FLOAT64, INT64, DType
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, full
from staticgraph.ops.cast import StopGradient, cast, expect
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.formulas import WithGradient
from staticgraph.ops.indexing import take, take_each
from staticgraph.ops.leaves import positions
from staticgraph.ops.precision import in_full_precision
from staticgraph.ops.shaping import move_axis
from staticgraph.ops.slicing import Concat

__all__ = ["batch_det", "batch_inv", "cholesky", "det", "inv"]

ROOT_STEPS = 50  # Each gains a factor of 2.25 on the least eigenvalue, so this covers what float64 can tell apart.


def _square(name: str, given: Operand) -> Tensor:
    a = floats(name, given)
    if a.ndim < 2:
        raise ShapeError(f"{name}: got shape {a.shape}, expected (..., n, n)")
    return expect(a, (*a.shape[:-1], a.shape[-2]), f"{name}: a")


def _turned(a: Tensor) -> Tensor:
    return move_axis(a, a.ndim - 2, a.ndim - 1)


def eye(size: Dim, dtype: DType) -> Tensor:
    return cast(apply("equal", positions((size, size), 0), positions((size, size), 1)), dtype)


def _eliminated(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gauss-Jordan with partial pivoting, which leaves the rows in their places.

    Gives the rows, and for each step on the first axis, the pivot with the sign of its exchanges and the row it is in.
    """
    down, places = rows.ndim - 2, positions(rows.shape, rows.ndim - 2)

    def step(carry: tuple[Tensor, Tensor], k: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        rows, unused = carry
        column = take(rows, k[None], down + 1)
        place = cast(reduction.argmax(where(unused, abs(column), -1), down), INT64)[..., None]
        is_pivot, pivot = apply("equal", places, place), take_each(column, place, down)
        row = take_each(rows, broadcast(place, (*place.shape[:-1], rows.shape[-1])), down)
        row = row / where(apply("equal", pivot, 0), 1, pivot)
        passed = reduction.sum(cast(unused & (places < place), rows.dtype), down, keepdims=True)
        signed = pivot * (1 - 2 * apply("fmod", passed, 2))
        return (where(is_pivot, row, rows - column * row), unused & ~is_pivot), (signed, place)

    start = StopGradient()(rows), full((*rows.shape[:-1], 1), True, BOOL)
    (reduced, _), (pivots, order) = scan(step, start, positions(rows.shape[-2:-1], 0))
    return reduced, pivots, order


@in_full_precision
def det(a: Operand) -> Tensor:
    """The determinant of each matrix of ``(..., n, n)``, as ``(...)``. A singular one has a gradient of NaN.

    >>> run(F.det([[1.0, 2.0], [3.0, 4.0]]))
    -2.0
    """
    rule = WithGradient("det", lambda gy, y, a: (gy * y)[..., None, None] * _turned(inv(a)))
    return widened("det", lambda a: rule(reduction.prod(_eliminated(a)[1][..., 0, 0], 0), a), _square("det", a))


@in_full_precision
def inv(a: Operand) -> Tensor:
    """The inverse of each matrix of ``(..., n, n)``. That of a singular one is NaN.

    >>> run(F.inv([[1.0, 2.0], [3.0, 4.0]]))
    [[-2.0, 1.0], [1.5, -0.5]]
    """

    def formula(a: Tensor) -> Tensor:
        size, down = a.shape[-1], a.ndim - 2
        reduced, pivots, order = _eliminated(Concat(down + 1)(a, broadcast(eye(size, a.dtype), a.shape)))
        inverse = take_each(reduced[..., size:], broadcast(move_axis(order[..., 0], 0, down), a.shape), down)
        value = where(reduction.min(abs(pivots), 0) > 0, expect(inverse, a.shape, "inv"), math.nan)
        return WithGradient("inv", lambda gy, y, a: -matmul(y, matmul(gy, y, transb=True), transa=True))(value, a)

    return widened("inv", formula, _square("inv", a))


def batch_det(a: Operand) -> Tensor:
    """``det`` of ``(batch, n, n)``.

    >>> run(F.batch_det([[[2.0]], [[3.0]]]))
    [2.0, 3.0]
    """
    return det(a)


def batch_inv(a: Operand) -> Tensor:
    """``inv`` of ``(batch, n, n)``.

    >>> run(F.batch_inv([[[2.0]]]))
    [[[0.5]]]
    """
    return inv(a)


def _cholesky_gradient(gy: Tensor, y: Tensor, a: Tensor) -> Tensor:
    inverse, inner = inv(y), matmul(y, gy, transa=True)
    below = positions(y.shape, y.ndim - 2) - positions(y.shape, y.ndim - 1)
    half = matmul(inverse, where(below > 0, inner, where(below < 0, 0, inner * 0.5)) @ inverse, transa=True)
    return (half + _turned(half)) * 0.5


@in_full_precision
def cholesky(a: Operand) -> Tensor:
    """The lower triangle L with ``L @ L.T = a``, for symmetric ``(..., n, n)``. NaN unless a is positive definite.

    >>> run(F.cholesky([[4.0, 2.0], [2.0, 10.0]]))
    [[2.0, 0.0], [1.0, 3.0]]
    """

    def step(rest: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        column = take(rest, k, rest.ndim - 1)
        column = where(
            positions(column.shape[-1:], 0) < k, 0, column / apply("sqrt", take(column, k[None], column.ndim - 1))
        )
        return rest - column[..., None] * column[..., None, :], column

    def formula(a: Tensor) -> Tensor:
        columns = scan(step, StopGradient()(a), positions(a.shape[-1:], 0))[1]
        return WithGradient("cholesky", _cholesky_gradient)(move_axis(columns, 0, a.ndim - 1), a)

    return widened("cholesky", formula, _square("cholesky", a))


def inverse_root(a: Tensor) -> Tensor:
    """``a ** -0.5`` for positive definite matrices, by the coupled Newton-Schulz iteration."""
    wide, unit = cast(a, FLOAT64), eye(a.shape[-1], FLOAT64)
    trace = StopGradient()(reduction.sum(wide * unit, (-2, -1), keepdims=True))

    def step(pair: tuple[Tensor, Tensor], _: None) -> tuple[tuple[Tensor, Tensor], None]:
        root, inverse = pair
        correction = 1.5 * unit - 0.5 * (inverse @ root)
        return (root @ correction, correction @ inverse), None

    (_, inverse), _ = scan(step, (wide / trace, broadcast(unit, a.shape)), length=ROOT_STEPS)
    return cast(inverse / apply("sqrt", trace), a.dtype)
