"""Combining updates into the rows of a table."""

from __future__ import annotations

from staticgraph.forms.arithmetic import floor_divide
from staticgraph.forms.integers import multilinear
from staticgraph.ir.dtypes import FLOAT64, INT32, is_below_int32, is_float
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.formulas import with_gradient_of
from staticgraph.ops.indexing import Put, Take, scatter_add
from staticgraph.ops.ordering import Argsort
from staticgraph.ops.row_folds import ScatterExtreme, fold_rows, identity_of, run_ends, take_from_one
from staticgraph.ops.shaping import along


def scatter_rows(x: Tensor, rows: Tensor, updates: Tensor, reduction: str, with_old: bool = True) -> Tensor:
    """x, with ``updates[i]`` combined into ``x[rows[i]]``. ``rows`` is a vector of int64 in range.

    ``reduction`` is add, mean, multiply, maximum or minimum. Without ``with_old``, it leaves out a row's old value.
    Two more replace the row. With "last" the last of its updates stays, and takes the gradient. "set" is cheaper, for
    a caller that leaves open which one stays; each takes the gradient.
    """
    if reduction == "set":
        return Put(0)(x, rows, updates)
    if rows.size == 0:
        return x
    if reduction == "last":
        order = Argsort(rows.size, False)(rows)
        last = run_ends(Take()(rows, order), order, x.shape[0])
        return where(along(last > 0, 0, x.ndim), take_from_one(updates, last, 0), x)
    old, new = (cast(own, INT32) if is_below_int32(x.dtype) else widen(own) for own in (x, updates))
    if reduction in ("add", "mean"):
        return cast(_summed(old, rows, new, reduction == "mean", with_old), x.dtype)
    return cast(_folded(old, rows, new, reduction, with_old), x.dtype)


def _hits(rows: Tensor, table: Tensor) -> Tensor:
    return along(scatter_add(full(rows.shape, 1, FLOAT64), rows, table.shape[0]), 0, table.ndim)


def _summed(old: Tensor, rows: Tensor, new: Tensor, is_mean: bool, with_old: bool) -> Tensor:
    count, hits = old.shape[0], _hits(rows, old)
    sums = multilinear(lambda part: scatter_add(part, rows, count), new)
    total = (old if with_old else where(hits > 0, 0, old)) + cast(sums, old.dtype)
    if not is_mean:
        return total
    terms = cast(hits + 1 if with_old else apply("maximum", hits, 1), old.dtype)
    return total / terms if is_float(old.dtype) else floor_divide(total, terms)


def _folded(old: Tensor, rows: Tensor, new: Tensor, function: str, with_old: bool) -> Tensor:
    count, is_extreme = old.shape[0], function != "multiply" and is_float(new.dtype)
    folded = ScatterExtreme(count, function)(new, rows) if is_extreme else fold_rows(new, rows, count, function)
    kept = old if with_old else where(_hits(rows, old) > 0, identity_of(function, old), old)
    y = apply(function, kept, folded)
    if not is_extreme:
        return y
    # Tied values share the gradient. As in PyTorch, an old value counts among them even where it is left out.
    old_wins, new_wins = apply("equal", old, y), apply("equal", new, Take()(y, rows))
    ties = cast(old_wins, y.dtype) + scatter_add(cast(new_wins, y.dtype), rows, count)
    winners = where(old_wins, kept, 0) + scatter_add(where(new_wins, new, 0), rows, count)
    return with_gradient_of(f"scatter_{function}", y, winners / apply("maximum", ties, 1))
