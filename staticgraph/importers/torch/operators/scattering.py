"""Combining new rows into a table, as ``scatter_reduce`` and its kin do."""

from __future__ import annotations

from collections.abc import Callable

import staticgraph.functions as F
from staticgraph.importers.torch.operators.table import working
from staticgraph.ir.dtypes import FLOAT64, is_float
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.formulas import WithGradient
from staticgraph.ops.indexing import Put, Take, scatter_add
from staticgraph.ops.shaping import reshape

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "amax": F.maximum,
    "amin": F.minimum,
    "prod": F.multiply,
    "multiply": F.multiply,
}


def _by_row(vector: Tensor, like: Tensor) -> Tensor:
    return reshape(vector, (vector.size, *[1] * (like.ndim - 1)))


def _folded(new: Tensor, rows: Tensor, hits: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """For each row of the table that is hit, all its new rows combined.

    Sorted by their rows, they form runs. Each round doubles how far back into its run an entry has looked.
    """
    order = F.argsort(rows)
    rows, new, reach = Take()(rows, order), Take()(new, order), 1
    while reach < len(rows):
        in_one_run = _by_row(F.equal(rows[reach:], rows[:-reach]), new)
        new = F.concat([new[:reach], F.where(in_one_run, combine(new[reach:], new[:-reach]), new[reach:])], 0)
        reach *= 2
    return Take()(new, cast(F.maximum(F.cumsum(hits) - 1, 0), order.dtype))


def scatter_rows(x: Tensor, rows: Tensor, new: Tensor, how: str, with_old: bool) -> Tensor:
    """``rows`` is a vector of int64 in range. Without ``with_old``, a row that is hit loses its old value."""
    if how == "set":
        return Put(0)(x, rows, new)
    if rows.size == 0:
        return x
    count = x.shape[0]
    hits = scatter_add(full(rows.shape, 1, FLOAT64), rows, count)
    is_hit = _by_row(hits > 0, x)
    if how not in _COMBINE:
        old, new = (widen(own) if is_float(x.dtype) else cast(own, FLOAT64) for own in (x, new))
        total = (old if with_old else F.where(is_hit, 0, old)) + scatter_add(new, rows, count)
        total = total / _by_row(cast(F.maximum(hits + with_old, 1), total.dtype), x) if how == "mean" else total
        return total if is_float(x.dtype) else F.floor(total)
    old, new = (cast(own, working(x.dtype)) for own in (x, new))
    folded = _folded(new, rows, hits, _COMBINE[how])
    y = F.where(is_hit, _COMBINE[how](old, folded) if with_old else folded, old)
    if how not in ("amax", "amin") or not is_float(x.dtype):
        return y

    def shared_by_ties(gy: Tensor, y: Tensor, old: Tensor, new: Tensor, rows: Tensor, is_hit: Tensor) -> list[Tensor]:
        """PyTorch counts a tied old value even where it is left out."""
        old_wins, new_wins = F.equal(old, y), F.equal(new, Take()(y, rows))
        share = gy / (cast(old_wins, gy.dtype) + scatter_add(cast(new_wins, gy.dtype), rows, count))
        of_old = F.where(old_wins if with_old else old_wins & ~is_hit, share, 0)
        return [of_old, F.where(new_wins, Take()(share, rows), 0), None, None]  # type: ignore[list-item]

    return WithGradient(f"scatter_{how}", shared_by_ties)(y, old, new, rows, is_hit)
