"""Scatters that do not add.

The updates are sorted by their rows, so that those of one row form a run. The runs are folded in place, and each row of
the table takes the end of its run.
"""

from __future__ import annotations

from dataclasses import dataclass

from staticgraph.ir.dtypes import FLOAT64, INT64, extremes
from staticgraph.ir.sizes import Dim, at_most, smaller
from staticgraph.ir.tensor import Kind, Op, Spec, Tensor
from staticgraph.ops.cast import cast
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import Take, scatter_add
from staticgraph.ops.leaves import Iota
from staticgraph.ops.ordering import Argsort
from staticgraph.ops.shaping import along, resized
from staticgraph.ops.slicing import Concat, narrow, pad

MOST_ROUNDS = 40  # Enough for 2**40 updates. Once a named number is bound, the rounds that it does not need are empty.


@dataclass(frozen=True)
class ScatterExtreme(Op):
    """``fold_rows`` of floats by "maximum" or "minimum". Its caller supplies the gradient."""

    kind = Kind.COMPOSITE
    rows: Dim
    function: str

    def infer(self, x: Tensor, index: Tensor) -> Spec:
        return Spec((self.rows, *x.shape[1:]), x.dtype)

    def expand(self, x: Tensor, index: Tensor) -> Tensor:
        return fold_rows(x, index, self.rows, self.function)

    def passes_gradients(self, node: Tensor) -> bool:
        return False


def identity_of(function: str, x: Tensor) -> float:
    return 1 if function == "multiply" else extremes(x.dtype)[function == "minimum"]


def fold_rows(x: Tensor, rows: Tensor, count: Dim, function: str) -> Tensor:
    """For each of ``count`` rows, the fold of all ``x[i]`` whose ``rows[i]`` names it."""
    order, identity = Argsort(rows.size, False)(rows), identity_of(function, x)
    sorted_rows = Take()(rows, order)
    runs = _fold_runs(sorted_rows, Take()(x, order), function, identity)
    return take_from_one(runs, run_ends(sorted_rows, Iota(rows.shape, INT64)(), count), identity)


def run_ends(sorted_rows: Tensor, labels: Tensor, count: Dim) -> Tensor:
    """For each of ``count`` rows, one more than the label at the end of its run. Without a run it is 0."""
    following = narrow(pad(sorted_rows, (0,), (sorted_rows.size + 1,), -1), 0, 1, sorted_rows.size)
    at_ends = where(apply("equal", sorted_rows, following), 0, labels + 1)
    return cast(scatter_add(cast(at_ends, FLOAT64), sorted_rows, count), INT64)


def take_from_one(x: Tensor, index: Tensor, fill: float) -> Tensor:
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
