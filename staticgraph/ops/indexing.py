"""Reading, adding and writing rows by index."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from staticgraph.errors import BoundsError
from staticgraph.ir.dtypes import FLOAT64, INT32, INT64, Array, is_float
from staticgraph.ir.sizes import Dim, Shape, row_major
from staticgraph.ir.tensor import Kind, Op, Order, Spec, Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.formulas import WithGradient
from staticgraph.ops.leaves import positions
from staticgraph.ops.shaping import move_axis, reshape, resized, transpose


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
        """A selection along another axis reads a transposed table, and leaves the axes where they lay. From a
        vector, the result lies as the indices do."""
        return Order.LIKE_OPERANDS if 1 in (x.ndim for x in node.inputs) and node.ndim > 2 else Order.ROW_MAJOR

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

    def order(self, node: Tensor) -> Order:
        return Take().order(node)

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


@dataclass(frozen=True)
class Put(Op):
    """x, with ``values`` in the places that ``index``, an int64 vector, names along ``axis``.

    The indices must be in range. Equal ones must bring equal values, and then there is no gradient.
    """

    kind = Kind.HEAVY
    reads_dense = True
    axis: int

    def infer(self, x: Tensor, index: Tensor, values: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def starts_from(self, result: int) -> int | None:
        return 0

    def reference(self, x: Array, index: Array, values: Array) -> Array:
        self.execute((x, index, values), {0: (y := np.empty(x.shape, x.dtype))})
        return y

    def execute(self, operands: Sequence[Array], results: Mapping[int, Array]) -> None:
        (x, index, values), y = operands, results[0]
        if not np.may_share_memory(x, y):
            y[...] = x
        y[(slice(None),) * self.axis + (index,)] = values

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor, index: Tensor, values: Tensor) -> tuple[Tensor, None, Tensor]:
        return self(gy, index, full(values.shape, 0, gy.dtype)), None, take(gy, index, self.axis)

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return node.inputs[0]

    def flops(self, node: Tensor) -> int:
        return 0


@dataclass(frozen=True)
class FirstEqual(Op):
    """For each entry of an int64 vector, none of them negative, the place of the first that equals it."""

    kind = Kind.HEAVY
    reads_dense = True

    def infer(self, index: Tensor) -> Spec:
        return Spec(index.shape, index.dtype)

    def reference(self, index: Array) -> Array:
        _, firsts, ranks = np.unique(index, return_index=True, return_inverse=True)
        return firsts[ranks].astype(index.dtype)

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return node


def take(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """``numpy.take``, for indices that are in range and not negative."""
    y = Take()(move_axis(x, axis, 0), index)
    return transpose(y, [*range(index.ndim, index.ndim + axis), *range(index.ndim), *range(index.ndim + axis, y.ndim)])


def flat_places(shape: Shape, index: Tensor, axis: int) -> Tensor:
    """The row-major places in ``shape`` of the elements that ``take_each`` reads."""
    place = index * row_major(shape)[axis]
    for other, (size, stride) in enumerate(zip(shape, row_major(shape), strict=True)):
        if other != axis and size != 1:
            place = place + positions(index.shape, other) * stride
    return place


def take_each(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """``numpy.take_along_axis`` in the shape of ``index``, which is int64, in range and not negative."""
    is_small = isinstance(x.size, int) and x.size < 1 << 31
    y = Take()(reshape(x, (x.size,)), cast(flat_places(x.shape, index, axis), INT32 if is_small else INT64))
    if not is_float(x.dtype) or index.shape != resized(x.shape, axis, 1):
        return y
    from_end = axis - x.ndim

    def gradient(gy: Tensor, y: Tensor, x: Tensor, index: Tensor) -> tuple[Tensor, None]:
        """Each row has one index, so nothing adds up."""
        return where(apply("equal", positions(x.shape, x.ndim + from_end), index), gy, 0), None

    return WithGradient("take", gradient)(y, x, index)


def scatter_add(x: Tensor, index: Tensor, rows: Dim) -> Tensor:
    """For floats only."""
    return cast(ScatterAdd(rows)(widen(x), index), x.dtype)
