"""Combining updates into the rows of a table.

Only sums have an operator of their own. For any other reduction the updates are sorted by their rows, so that those of
one row form a run. The runs are folded in place, and each row of the table takes the end of its run.
"""

from __future__ import annotations

from staticgraph.forms.arithmetic import floor_divide
from staticgraph.forms.integers import multilinear
from staticgraph.ir.dtypes import FLOAT64, INT32, INT64, extremes, is_float
from staticgraph.ir.sizes import Dim, at_most, smaller
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.formulas import with_gradient_of
from staticgraph.ops.indexing import Put, Take, scatter_add
from staticgraph.ops.leaves import Iota
from staticgraph.ops.ordering import Argsort
from staticgraph.ops.shaping import along, resized
from staticgraph.ops.slicing import Concat, narrow, pad

MOST_ROUNDS = 40  # Enough for 2**40 updates. Once a named number is bound, the rounds that it does not need are empty.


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
        last = _run_ends(Take()(rows, order), order, x.shape[0])
        return where(along(last > 0, 0, x.ndim), _take_from_one(updates, last, 0), x)
    old, new = (cast(own, INT32) if x.dtype.itemsize == 1 else widen(own) for own in (x, updates))
    if reduction in ("add", "mean"):
        return cast(_summed(old, rows, new, reduction == "mean", with_old), x.dtype)
    return cast(_folded(old, rows, new, reduction, with_old), x.dtype)


def _summed(old: Tensor, rows: Tensor, new: Tensor, is_mean: bool, with_old: bool) -> Tensor:
    count = old.shape[0]
    hits = along(scatter_add(full(rows.shape, 1, FLOAT64), rows, count), 0, old.ndim)
    sums = multilinear(lambda part: scatter_add(part, rows, count), new)
    total = (old if with_old else where(hits > 0, 0, old)) + cast(sums, old.dtype)
    if not is_mean:
        return total
    terms = cast(hits + 1 if with_old else apply("maximum", hits, 1), old.dtype)
    return total / terms if is_float(old.dtype) else floor_divide(total, terms)


def _run_ends(sorted_rows: Tensor, labels: Tensor, count: Dim) -> Tensor:
    """For each of ``count`` rows, one more than the label at the end of its run. Without a run it is 0."""
    following = narrow(pad(sorted_rows, (0,), (sorted_rows.size + 1,), -1), 0, 1, sorted_rows.size)
    at_ends = where(apply("equal", sorted_rows, following), 0, labels + 1)
    return cast(scatter_add(cast(at_ends, FLOAT64), sorted_rows, count), INT64)


def _take_from_one(x: Tensor, index: Tensor, fill: float) -> Tensor:
    """Index 0 reads ``fill``."""
    return Take()(pad(x, resized((0,) * x.ndim, 0, 1), resized(x.shape, 0, x.shape[0] + 1), fill), index)


def _fold_runs(sorted_rows: Tensor, values: Tensor, function: str, identity: float) -> Tensor:
    """Each value with all before it in its run. Each round doubles how far back a value has looked."""
    length = sorted_rows.size
    for level in range(MOST_ROUNDS):
        if at_most(length, 2**level):
            break
        done = smaller(2**level, length)
        rest = length - done
        in_one_run = apply("equal", narrow(sorted_rows, 0, done, rest), narrow(sorted_rows, 0, 0, rest))
        earlier = where(along(in_one_run, 0, values.ndim), narrow(values, 0, 0, rest), identity)
        values = Concat(0)(narrow(values, 0, 0, done), apply(function, narrow(values, 0, done, rest), earlier))
    return values


def _folded(old: Tensor, rows: Tensor, new: Tensor, function: str, with_old: bool) -> Tensor:
    count, order = old.shape[0], Argsort(rows.size, False)(rows)
    identity = 1 if function == "multiply" else extremes(old.dtype)[function == "minimum"]
    sorted_rows = Take()(rows, order)
    ends = _run_ends(sorted_rows, Iota(rows.shape, INT64)(), count)
    runs = _fold_runs(sorted_rows, Take()(new, order), function, identity)
    kept = old if with_old else where(along(ends > 0, 0, old.ndim), identity, old)
    y = apply(function, kept, _take_from_one(runs, ends, identity))
    if function == "multiply" or not is_float(y.dtype):
        return y
    # Tied values share the gradient. As in PyTorch, an old value counts among them even where it is left out.
    old_wins, new_wins = apply("equal", old, y), apply("equal", new, Take()(y, rows))
    ties = cast(old_wins, y.dtype) + scatter_add(cast(new_wins, y.dtype), rows, count)
    winners = where(old_wins, kept, 0) + scatter_add(where(new_wins, new, 0), rows, count)
    return with_gradient_of(f"scatter_{function}", y, winners / apply("maximum", ties, 1))
