"""Factorizations and solvers. ONNX has none, so each is a scan over the columns."""

from __future__ import annotations

import math
from collections.abc import Callable

import staticgraph.functions as F
from staticgraph.exporters.onnx_export.translator import Rule, Rules, Translator
from staticgraph.functions.control import scan
from staticgraph.ir.dtypes import INT64
from staticgraph.ir.graph import Graph
from staticgraph.ir.tensor import Op, Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import cast, expect
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import take, take_each
from staticgraph.ops.leaves import Input, positions
from staticgraph.ops.linalg import Cholesky, Lu, LuSolve, TriangularSolve, transposed
from staticgraph.ops.ordering import Argsort
from staticgraph.ops.shaping import move_axis
from staticgraph.ops.slicing import Concat, narrow
from staticgraph.passes.loops.prune import prune


def _row(a: Tensor, k: Tensor) -> Tensor:
    return take(a, k[None], a.ndim - 2)


def _column(a: Tensor, k: Tensor) -> Tensor:
    return take(a, k[None], a.ndim - 1)


def _row_numbers(a: Tensor) -> Tensor:
    return positions(a.shape, a.ndim - 2)


def _steps(a: Tensor) -> Tensor:
    return positions(a.shape[-1:], 0)


def _rows_in_order(a: Tensor, order: Tensor) -> Tensor:
    return take_each(a, broadcast(order, a.shape), a.ndim - 2)


def _nan_unless(is_valid: Tensor, x: Tensor) -> Tensor:
    """``is_valid`` has a matrix of one element for each step."""
    return where(F.min(cast(is_valid, x.dtype), 0) > 0, x, math.nan)


def _cholesky(op: Cholesky, a: Tensor) -> Tensor:
    def step(rest: Tensor, k: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        column = _column(rest, k)
        column = where(_row_numbers(a) < k, 0, column / apply("sqrt", _row(column, k)))
        return rest - column * transposed(column), (column[..., 0], _row(column, k))

    _, (columns, roots) = scan(step, a, _steps(a))
    return _nan_unless(roots > 0, move_axis(columns, 0, a.ndim - 1))


def _lu(op: Lu, a: Tensor) -> Tensor:
    rows, columns = _row_numbers(a), positions(a.shape, a.ndim - 1)

    def step(carry: tuple[Tensor, Tensor], k: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        best = cast(F.argmax(where(rows < k, -1, abs(_column(carry[0], k))), -2), INT64)[..., None]
        exchange = where(apply("equal", rows, k), best, where(apply("equal", rows, best), k, rows))
        factors, order = (_rows_in_order(x, exchange) for x in carry)
        upper = _row(factors, k)
        pivot = _column(upper, k)
        lower = _column(factors, k) / where(apply("equal", pivot, 0), 1, pivot)
        eliminated = where(columns > k, factors - lower * upper, lower)
        factors = where((rows > k) & (columns >= k), eliminated, factors)
        return (factors, order), where(apply("equal", best, k), pivot, -pivot)[..., 0]

    (factors, order), pivots = scan(step, (a, broadcast(cast(rows, a.dtype), (*a.shape[:-1], 1))), _steps(a))
    return Concat(a.ndim - 2)(factors, transposed(order), move_axis(pivots, 0, a.ndim - 1))


def _substituted(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    rows = _row_numbers(b)

    def step(x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        column = _column(a, k)
        pivot = _row(column, k)
        solved = _row(x, k) if unit else _row(x, k) / pivot
        x = where(rows < k if upper else rows > k, x - column * solved, x)
        return where(apply("equal", rows, k), solved, x), pivot

    x, pivots = scan(step, b, _steps(a), reverse=upper)
    return x if unit else _nan_unless(apply("not_equal", pivots, 0), x)


def _lu_solve(op: LuSolve, lu: Tensor, b: Tensor) -> Tensor:
    size = lu.shape[-1]
    factors, order = narrow(lu, lu.ndim - 2, 0, size), cast(narrow(lu, lu.ndim - 2, size, 1), INT64)
    if not op.transposed:
        return _substituted(factors, _substituted(factors, _rows_in_order(b, transposed(order)), False, True), True)
    x = _substituted(transposed(factors), _substituted(transposed(factors), b, False), True, True)
    return _rows_in_order(x, transposed(Argsort(size, False)(order)))


def _as_rule(formula: Callable[..., Tensor]) -> Rule:
    def rule(onnx: Translator, node: Tensor, op: Op, *operands: Tensor) -> Tensor:
        """The scans are pruned on stand-ins, or the loops behind the operands would be rebuilt too."""
        stand_ins = {Input("", x.shape, x.dtype)(): x for x in operands}
        graph = prune(Graph([expect(formula(op, *stand_ins), node.shape, op.name)]))
        return graph.rewrite(lambda x: stand_ins.get(x, x)).outputs[0]

    return rule


RULES: Rules = {
    Cholesky: _as_rule(_cholesky),
    Lu: _as_rule(_lu),
    TriangularSolve: _as_rule(lambda op, a, b: _substituted(a, b, op.upper)),
    LuSolve: _as_rule(_lu_solve),
}
