"""Factorizations of square matrices, and solving with the factors.

Operands are float32 or float64, and have the same leading axes. Where there is no answer, a whole matrix is NaN.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

import numpy as np

from staticgraph.ir.dtypes import Array
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.einsum import einsum
from staticgraph.ops.elementwise import where
from staticgraph.ops.leaves import positions
from staticgraph.ops.shaping import move_axis

MOST_UNROLLED = 4  # Products of smaller matrices would leave a microkernel all but empty.
REFERENCE_BLOCK = 32  # Rows that a reference takes one by one, between its products.


def transposed(a: Tensor) -> Tensor:
    return move_axis(a, a.ndim - 2, a.ndim - 1)


def times_transposed(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b.T`` for each pair of matrices."""
    sizes = (*a.shape[-2:], b.shape[-2])
    if a.shape[-1] == 1 or all(isinstance(size, int) and 0 < size <= MOST_UNROLLED for size in sizes):
        terms = (a[..., :, None, k] * b[..., None, :, k] for k in range(a.dims[-1]))
        return functools.reduce(operator.add, terms)
    stack = range(a.ndim - 2)
    return einsum(a, [*stack, *"ik"], b, [*stack, *"jk"], [*stack, *"ij"])


def _rows_and_columns(a: Tensor) -> tuple[Tensor, Tensor]:
    return positions(a.shape, a.ndim - 2), positions(a.shape, a.ndim - 1)


def _diagonal(a: Array) -> Array:
    return np.diagonal(a, axis1=-2, axis2=-1)


def _nan_unless(is_valid: Array, x: Array) -> Array:
    """``is_valid`` has an entry for each pivot."""
    return np.where(is_valid[..., None].all(-2, keepdims=True), x, x.dtype.type(np.nan))


def _substituted(a: Array, b: Array, upper: bool, unit: bool = False) -> Array:
    """The solution for one triangle of a. With ``unit`` its diagonal counts as ones."""
    if upper:
        return _substituted(a[..., ::-1, ::-1], b[..., ::-1, :], False, unit)[..., ::-1, :]
    x = b.copy()
    for first in range(0, a.shape[-1], REFERENCE_BLOCK):
        end = min(first + REFERENCE_BLOCK, a.shape[-1])
        x[..., first:end, :] -= a[..., first:end, :first].copy() @ x[..., :first, :]
        for row in range(first, end):
            x[..., row, :] -= (a[..., row, None, first:row].copy() @ x[..., first:row, :])[..., 0, :]
            if not unit:
                x[..., row, :] /= a[..., row, row, None]
    return x


@dataclass(frozen=True)
class MatrixOp(Op):
    kind = Kind.HEAVY

    def infer(self, *operands: Tensor) -> Spec:
        return Spec(operands[-1].shape, operands[-1].dtype)

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return node  # Its result is empty whenever an operand is.


@dataclass(frozen=True)
class Cholesky(MatrixOp):
    """The lower triangle L with ``L @ L.T = a``. It reads the lower triangle of a. Its gradient is symmetric."""

    def reference(self, a: Array) -> Array:
        y = np.zeros(a.shape, a.dtype)
        with np.errstate(all="ignore"):
            for k in range(a.shape[-1]):
                column = a[..., k:, k] - (y[..., k:, :k] @ y[..., k, :k, None])[..., 0]
                y[..., k:, k] = column / np.sqrt(column[..., :1])
        return _nan_unless(_diagonal(y) > 0, y)

    def gradient(self, gy: Tensor, y: Tensor, a: Tensor) -> tuple[Tensor]:
        """``inv(L.T) @ S @ inv(L)``, where S is half the lower triangle of ``L.T @ gy``, mirrored."""
        rows, columns = _rows_and_columns(y)
        inner = times_transposed(transposed(y), transposed(where(rows >= columns, gy, 0)))
        mirrored = where(rows >= columns, inner, transposed(inner)) * 0.5
        solve = TriangularSolve(upper=True)
        return (solve(transposed(y), transposed(solve(transposed(y), mirrored))),)

    def flops(self, node: Tensor) -> int:
        return node.count * node.dims[-1] // 3


@dataclass(frozen=True)
class Lu(MatrixOp):
    """Elimination with partial pivoting, from ``(..., n, n)`` to ``(..., n + 2, n)``. It has no gradient.

    The first n rows hold U, and below it L without its diagonal of ones. Row n is ``order``, with ``a[order] = L @ U``.
    The last row is the diagonal of U, negated where rows were exchanged, so its product is the determinant.
    """

    def infer(self, *operands: Tensor) -> Spec:
        (a,) = operands
        return Spec((*a.shape[:-2], a.shape[-1] + 2, a.shape[-1]), a.dtype)

    def passes_gradients(self, node: Tensor) -> bool:
        return False

    def reference(self, a: Array) -> Array:
        size = a.shape[-1]
        y = np.zeros((*a.shape[:-2], size + 2, size), a.dtype)
        if not y.size:
            return y
        y[..., :size, :] = a
        y[..., size, :] = np.arange(size)
        stack = y.reshape(-1, size + 2, size)
        each, factors, order = np.arange(len(stack)), stack[:, :size], stack[:, size]
        with np.errstate(all="ignore"):
            for k in range(size):  # Crout's order, in which each column and row is one product.
                factors[:, k:, k] -= (factors[:, k:, :k] @ factors[:, :k, k, None])[..., 0]
                best = k + np.abs(factors[:, k:, k]).argmax(1)
                for rows in (factors, order):
                    rows[each, k], rows[each, best] = rows[each, best], rows[each, k]
                pivot = factors[:, k, k]
                factors[:, k, k + 1 :] -= (factors[:, k, None, :k] @ factors[:, :k, k + 1 :])[:, 0]
                factors[:, k + 1 :, k] /= np.where(pivot == 0, 1, pivot)[:, None]
                stack[:, size + 1, k] = np.where(best == k, pivot, -pivot)
        return y

    def flops(self, node: Tensor) -> int:
        return 2 * node.inputs[0].count * node.dims[-1] // 3


@dataclass(frozen=True)
class TriangularSolve(MatrixOp):
    """x with ``a @ x = b``, for one triangle of a. It does not read the other."""

    upper: bool

    @property
    def name(self) -> str:
        return "solve_triangular"

    def reference(self, a: Array, b: Array) -> Array:
        with np.errstate(all="ignore"):
            return _nan_unless(_diagonal(a) != 0, _substituted(a, b, self.upper))

    def gradient(self, gy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        gb = TriangularSolve(not self.upper)(transposed(a), gy)
        rows, columns = _rows_and_columns(a)
        return where(rows <= columns if self.upper else rows >= columns, -times_transposed(gb, y), 0), gb

    def flops(self, node: Tensor) -> int:
        return node.count * node.dims[-2]


@dataclass(frozen=True)
class LuSolve(MatrixOp):
    """x with ``a @ x = b``, or with ``a.T @ x = b``, from the ``Lu`` of a. Its caller gives it a gradient."""

    transposed: bool

    def reference(self, lu: Array, b: Array) -> Array:
        size = lu.shape[-1]
        factors, order = lu[..., :size, :], lu[..., size, :, None].astype(np.int64)
        with np.errstate(all="ignore"):
            if self.transposed:
                flipped = factors.swapaxes(-2, -1)
                x = _substituted(flipped, _substituted(flipped, b, False), True, unit=True)
                x = np.take_along_axis(x, order.argsort(-2), -2)
            else:
                x = _substituted(factors, _substituted(factors, np.take_along_axis(b, order, -2), False, True), True)
        return _nan_unless(_diagonal(factors) != 0, x)

    def flops(self, node: Tensor) -> int:
        return 2 * node.count * node.dims[-2]
