"""Determinants, inverses, factors and linear systems, of one matrix or of a stack."""

from __future__ import annotations

import functools
from collections.abc import Callable

from staticgraph.errors import ShapeError
from staticgraph.functions import reduction
from staticgraph.functions.checks import Operand, floats, widened
from staticgraph.functions.control import scan
from staticgraph.functions.elementary import sign
from staticgraph.ir.dtypes import FLOAT64, DType
from staticgraph.ir.sizes import Dim, differ, product
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast, common_shape
from staticgraph.ops.cast import StopGradient, cast, expect, widen
from staticgraph.ops.elementwise import apply, same_dtype
from staticgraph.ops.formulas import WithGradient
from staticgraph.ops.leaves import positions
from staticgraph.ops.linalg import Cholesky, Lu, LuSolve, TriangularSolve, times_transposed, transposed
from staticgraph.ops.precision import in_full_precision
from staticgraph.ops.shaping import move_axis, reshape

__all__ = ["batch_det", "batch_inv", "cholesky", "det", "inv", "solve", "solve_triangular"]

ROOT_STEPS = 50  # Each gains a factor of 2.25 on the least eigenvalue, so this covers what float64 can tell apart.


def _square(name: str, given: Operand) -> Tensor:
    a = floats(name, given)
    if a.ndim < 2:
        raise ShapeError(f"{name}: got shape {a.shape}, expected (..., n, n)")
    return expect(a, (*a.shape[:-1], a.shape[-2]), f"{name}: a")


def eye(size: Dim, dtype: DType) -> Tensor:
    return cast(apply("equal", positions((size, size), 0), positions((size, size), 1)), dtype)


def _solution(a: Tensor, b: Tensor, transposes: bool = False) -> Tensor:
    """``inv(a) @ b`` or ``inv(a).T @ b``. Equal nodes are merged, so a value and its gradients share one ``Lu``."""
    value = LuSolve(transposes)(Lu()(a), StopGradient()(b))
    return WithGradient("solve", _transposed_gradients if transposes else _solution_gradients)(value, a, b)


def _solution_gradients(gy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    gb = _solution(a, gy, transposes=True)
    return -times_transposed(gb, y), gb


def _transposed_gradients(gy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    gb = _solution(a, gy)
    return -times_transposed(y, gb), gb


def _inverse(a: Tensor) -> Tensor:
    value = LuSolve(transposed=False)(Lu()(a), broadcast(eye(a.shape[-1], a.dtype), a.shape))
    return WithGradient("inv", _inverse_gradient)(value, a)


def _inverse_gradient(gy: Tensor, y: Tensor, a: Tensor) -> Tensor:
    return -times_transposed(transposed(y), transposed(times_transposed(gy, y)))


def _log_det_gradient(gy: Tensor, y: Tensor, a: Tensor) -> Tensor:
    return gy[..., None, None] * _solution(a, broadcast(eye(a.shape[-1], a.dtype), a.shape), transposes=True)


def _signed_pivots(a: Tensor) -> Tensor:
    return Lu()(a)[..., -1, :]


@in_full_precision
def det(a: Operand) -> Tensor:
    """The determinant of each matrix of ``(..., n, n)``, as ``(...)``. A singular one has a gradient of NaN.

    >>> run(F.det([[1.0, 2.0], [3.0, 4.0]]))
    -2.0
    """
    rule = WithGradient("det", lambda gy, y, a: _log_det_gradient(gy * y, y, a))
    return widened("det", lambda a: rule(reduction.prod(_signed_pivots(a), -1), a), _square("det", a))


@in_full_precision
def slogdet(a: Operand) -> tuple[Tensor, Tensor]:
    """The sign of ``det`` and the logarithm of its magnitude, which does not overflow."""
    a = _square("slogdet", a)
    wide = widen(a)
    pivots = _signed_pivots(wide)
    logarithm = WithGradient("slogdet", _log_det_gradient)(reduction.sum(apply("log", abs(pivots)), -1), wide)
    return cast(reduction.prod(sign(pivots), -1), a.dtype), cast(logarithm, a.dtype)


@in_full_precision
def inv(a: Operand) -> Tensor:
    """The inverse of each matrix of ``(..., n, n)``. That of a singular one is NaN.

    ``solve(a, b)`` is faster and more accurate than ``inv(a) @ b``.

    >>> run(F.inv([[1.0, 2.0], [3.0, 4.0]]))
    [[-2.0, 1.0], [1.5, -0.5]]
    """
    return widened("inv", _inverse, _square("inv", a))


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


@in_full_precision
def cholesky(a: Operand) -> Tensor:
    """The lower triangle L with ``L @ L.T = a``, for symmetric ``(..., n, n)``. NaN unless a is positive definite.

    It reads only the lower triangle of a. Its gradient is symmetric, as PyTorch's is.

    >>> run(F.cholesky([[4.0, 2.0], [2.0, 10.0]]))
    [[2.0, 0.0], [1.0, 3.0]]
    """
    return widened("cholesky", Cholesky(), _square("cholesky", a))


def _solve_stacks(name: str, solver: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Checks the operands of a ``solver``, and gives them the same leading axes."""
    size = a.shape[-1]
    if b.ndim == 1 and not differ(b.shape[0], size):
        return _solve_stacks(name, solver, a, b[:, None])[..., 0]
    if b.ndim < 2 or differ(b.shape[-2], size):
        raise ShapeError(f"{name}: got b of shape {b.shape} for a of shape {a.shape}, expected (..., {size}, k)")
    stack = common_shape(name, [a.shape[:-2], b.shape[:-2]])
    columns = b.shape[-1]
    b = broadcast(expect(b, (*b.shape[:-2], size, columns), f"{name}: b"), (*stack, size, columns), name)
    if stack and product(a.shape[:-2]) == 1:  # One matrix, with the whole stack as its columns.
        rows = move_axis(b, len(stack), 0)
        solved = solver(reshape(a, (size, size)), reshape(rows, (size, product(stack) * columns)))
        return move_axis(reshape(solved, rows.shape), 0, len(stack))
    return solver(broadcast(a, (*stack, size, size), name), b)


@in_full_precision
def solve(a: Operand, b: Operand) -> Tensor:
    """x with ``a @ x = b``, for a of ``(..., n, n)`` and b of ``(..., n, k)`` or ``(n,)``. Leading axes broadcast.

    It eliminates with partial pivoting. If that meets a pivot of zero, the matrix is singular and its x is NaN.
    A matrix that is singular only within rounding gives huge values, as in LAPACK.

    >>> run(F.solve([[0.0, 2.0], [4.0, 1.0]], [[6.0], [7.0]]))
    [[1.0], [3.0]]
    """
    a, b = same_dtype("solve", [a, b])
    return widened("solve", functools.partial(_solve_stacks, "solve", _solution), _square("solve", a), b)


@in_full_precision
def solve_triangular(a: Operand, b: Operand, *, upper: bool = False) -> Tensor:
    """``solve`` for the lower or the ``upper`` triangle of a, without reading the other one.

    With a zero on the diagonal, all of that matrix's x is NaN.

    >>> run(F.solve_triangular([[2.0, 0.0], [1.0, 3.0]], [[4.0], [5.0]]))
    [[2.0], [1.0]]
    """
    name = "solve_triangular"
    a, b = same_dtype(name, [a, b])
    return widened(name, functools.partial(_solve_stacks, name, TriangularSolve(bool(upper))), _square(name, a), b)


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
