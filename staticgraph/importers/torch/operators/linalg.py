"""Factorizations and linear systems. A matrix that fails gives NaN, for which ``recording.py`` adds a check."""

from __future__ import annotations

import math

import staticgraph.functions as F
from staticgraph.functions.linalg import eye, slogdet
from staticgraph.importers.torch.operators.table import Call, add_rows, converts
from staticgraph.ir.dtypes import INT32
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import cast
from staticgraph.ops.formulas import WithGradient
from staticgraph.ops.linalg import times_transposed, transposed


@converts("linalg_cholesky cholesky")
def _cholesky(call: Call, a: Tensor, upper: bool) -> Tensor:
    return transposed(F.cholesky(transposed(a))) if upper else F.cholesky(a)


def _with_info(y: Tensor) -> list[Tensor]:
    """The ``info`` of a matrix that has failed is 1. In PyTorch it also tells at which row."""
    return [y, cast(F.sum(cast(F.isnan(y[..., :1, :1]), INT32), (-2, -1)), INT32)]


@converts("linalg_solve")
def _solve(call: Call, a: Tensor, b: Tensor, left: bool) -> Tensor:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return F.solve(a, b[..., None])[..., 0]
    return F.solve(a, b) if left else transposed(F.solve(transposed(a), transposed(b)))


@converts("linalg_solve_triangular")
def _solve_triangular(call: Call, a: Tensor, b: Tensor, upper: bool, left: bool, is_unit: bool) -> Tensor:
    if is_unit:
        a = F.where(eye(a.shape[-1], a.dtype) > 0, 1, a)
    if left:
        return F.solve_triangular(a, b, upper=upper)
    return transposed(F.solve_triangular(transposed(a), transposed(b), upper=not upper))


def _solved_with_factor(lower: Tensor, b: Tensor) -> Tensor:
    value = F.solve_triangular(transposed(lower), F.solve_triangular(lower, b), upper=True)
    return WithGradient("solve", _factor_gradients)(
        value, broadcast(lower, (*value.shape[:-1], b.shape[-2])), broadcast(b, value.shape)
    )


def _factor_gradients(gy: Tensor, y: Tensor, lower: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """As in PyTorch, the triangle that is not read gets a gradient too."""
    gb = _solved_with_factor(lower, gy)
    half = times_transposed(gb, y)
    return -times_transposed(half + transposed(half), transposed(lower)), gb


@converts("cholesky_solve")
def _cholesky_solve(call: Call, b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    return _solved_with_factor(transposed(factor) if upper else factor, b)


@converts("logdet")
def _log_det(call: Call, a: Tensor) -> Tensor:
    sign, logarithm = slogdet(a)
    return F.where(sign < 0, math.nan, logarithm)


add_rows(
    {
        "linalg_cholesky_ex": lambda call, a, upper, checks: _with_info(_cholesky(call, a, upper)),
        "cholesky_inverse": lambda call, a, upper: _cholesky_solve(call, eye(a.shape[-1], a.dtype), a, upper),
        "linalg_det": lambda call, a: F.det(a),
        "linalg_slogdet": lambda call, a: slogdet(a),
        "linalg_inv": lambda call, a: F.inv(a),
        "linalg_inv_ex": lambda call, a, checks: _with_info(F.inv(a)),
    }
)
