"""Reading and adding rows by index."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from staticgraph.errors import BoundsError
from staticgraph.ir.dtypes import FLOAT64, Array
from staticgraph.ir.sizes import Dim
from staticgraph.ir.tensor import Kind, Op, Order, Spec, Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, widen


@dataclass(frozen=True)
class CheckIndex(Op):
    """Passes on integers in ``[low, high)``, and refuses the call for any other."""

    kind = Kind.MAP
    low: Dim
    high: Dim
    what: str

    @property
    def may_refuse(self) -> bool:
        return True

    def infer(self, index: Tensor) -> Spec:
        return Spec(index.shape, index.dtype)

    def reference(self, index: Array) -> Array:
        wrong = (index < int(self.low)) | (index >= int(self.high))
        if wrong.any():
            raise self.refusal(int(index[wrong].flat[0]))
        return index.copy()

    def refusal(self, index: int) -> BoundsError:
        return BoundsError(f"{self.what} {index} is out of range, expected at least {self.low} and below {self.high}")


@dataclass(frozen=True)
class Take(Op):
    """``y[i, j] = x[index[i], j]``, where ``i`` and ``j`` are any number of axes. The indices must be in range."""

    kind = Kind.GATHER

    def infer(self, x: Tensor, index: Tensor) -> Spec:
        return Spec(index.shape + x.shape[1:], x.dtype)

    def order(self, node: Tensor) -> Order:
        return Order.ROW_MAJOR

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return node  # Taking from nothing never runs, since its index check refuses the call.

    def reference(self, x: Array, index: Array) -> Array:
        return np.asarray(x[index])

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor, index: Tensor) -> tuple[Tensor, None]:
        return scatter_add(gy, index, x.shape[0]), None


@dataclass(frozen=True)
class ScatterAdd(Op):
    """``y[index[i], j] += x[i, j]``, from zeros: the transpose of Take."""

    kind = Kind.HEAVY
    rows: Dim

    def infer(self, x: Tensor, index: Tensor) -> Spec:
        return Spec((self.rows, *x.shape[index.ndim :]), x.dtype)

    def reference(self, x: Array, index: Array) -> Array:
        row = x.shape[index.ndim :]
        width = int(np.prod(row, dtype=np.int64))
        cells = index.reshape(-1, 1).astype(np.intp) * width + np.arange(width)
        sums = np.bincount(cells.ravel(), x.astype(FLOAT64).ravel(), int(self.rows) * width)
        return sums.astype(x.dtype).reshape(int(self.rows), *row)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor, index: Tensor) -> tuple[Tensor, None]:
        return Take()(gy, index), None

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return full(node.shape, 0, node.dtype)

    def flops(self, node: Tensor) -> int:
        return node.inputs[0].count


def scatter_add(x: Tensor, index: Tensor, rows: Dim) -> Tensor:
    """For floats only."""
    return cast(ScatterAdd(rows)(widen(x), index), x.dtype)
