"""``as_strided``: addressing the row of cells behind a tensor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.dtypes import INT64, Array
from staticgraph.ir.sizes import Dim, Shape, at_most, below, is_static, larger, positive, product
from staticgraph.ir.tensor import Cells, Kind, Op, Spec, Tensor
from staticgraph.ops.broadcast import full, sum_over
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import Take, scatter_add
from staticgraph.ops.leaves import Iota, constant
from staticgraph.ops.shaping import Ints, View, ints, reshape, resized, transpose
from staticgraph.ops.slicing import Concat, Slice, narrow

MOST_GROWTH = 4  # Of the elements, as their gaps are filled with zeros. Beyond it a scatter costs less.


def cell_range(cells: Cells) -> tuple[Dim, Dim]:
    """The lowest and highest cell in use. A stride of unknown sign counts as positive."""
    low = high = cells.offset
    for size, stride in zip(cells.shape, cells.strides, strict=True):
        if at_most(stride, 0):
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def _check_cells(cells: Cells, length: Dim) -> None:
    if any(below(size, 0) for size in cells.shape):
        raise ShapeError(f"as_strided: got shape {cells.shape}, expected sizes of at least 0")
    low, high = cell_range(cells)
    reads = positive(product(cells.shape))
    if below(low * reads, 0) or below((length - 1 - high) * reads, 0):
        raise ShapeError(
            f"as_strided: shape {cells.shape}, strides {cells.strides} and offset {cells.offset} use cells "
            f"{low} to {high}, expected cells 0 to {length - 1}"
        )


@dataclass(frozen=True)
class ReadCells(View):
    """A view of a vector."""

    cells: Cells

    def infer(self, row: Tensor) -> Spec:
        _check_cells(self.cells, row.shape[0])
        return Spec(self.cells.shape, row.dtype)

    def reference(self, row: Array) -> Array:
        strides, offset = self.restride(row.shape, (1,))
        start, strides = row[offset:], tuple(stride * row.strides[0] for stride in strides)
        return np.lib.stride_tricks.as_strided(start, ints(self.cells.shape), strides, writeable=False)

    def gradient(self, gy: Tensor, y: Tensor, row: Tensor) -> tuple[Tensor]:
        return (add_into_cells(gy, self.cells, row.shape[0]),)

    def without_empty_operands(self, node: Tensor) -> Tensor:
        return full(node.shape, 0, node.dtype)

    def restride(self, shape: Ints, strides: Ints) -> tuple[Ints, int]:
        # No check limits a stride that is never taken, so it must not reach any address arithmetic.
        sizes, spacing = ints(self.cells.shape), 0 if 0 in self.cells.shape else strides[0]
        steps = (0 if size == 1 else step for size, step in zip(sizes, ints(self.cells.strides), strict=True))
        return tuple(step * spacing for step in steps), ints((self.cells.offset,))[0] * spacing


def _between_zeros(x: Tensor, axis: int, before: int, size: int) -> Tensor:
    """Unlike padding, this is vectorized along the last axis too."""
    head, tail = (full(resized(x.shape, axis, count), 0, x.dtype) for count in (before, size - before - x.dims[axis]))
    return Concat(axis)(*(part for part in (head, x, tail) if part.count))


def _overlap_add(x: Tensor, step: int) -> Tensor:
    """From ``(rows, count, length)`` to ``(rows, cells)``, where run k starts at cell ``k * step``."""
    rows, count, length = x.dims
    if step >= length:
        return narrow(reshape(_between_zeros(x, 2, 0, step), (rows, count * step)), 1, 0, (count - 1) * step + length)
    parts = -(-length // step)
    x = reshape(_between_zeros(x, 2, 0, parts * step), (rows, count, parts, step))
    x = transpose(x, (0, 2, 1, 3)) if parts < count else x
    # Read with one zero less in each line than was written, each line moves on by one against the last.
    lines, width = x.dims[1], count + parts - 1
    flat = reshape(_between_zeros(x, 2, 0, width + 1), (rows, lines * (width + 1) * step))
    sums = sum_over(reshape(narrow(flat, 1, 0, lines * width * step), (rows, lines, width * step)), (1,))
    return narrow(reshape(sums, (rows, width * step)), 1, 0, (count - 1) * step + length)


@dataclass(frozen=True)
class AddIntoCells(Op):
    """The transpose of ``ReadCells``."""

    kind = Kind.COMPOSITE
    cells: Cells
    length: Dim

    def infer(self, x: Tensor) -> Spec:
        return Spec((self.length,), x.dtype)

    def expand(self, x: Tensor) -> Tensor:
        cells = self.cells
        if is_static((*cells.shape, *cells.strides, cells.offset, self.length)) and x.count:
            low, high = map(int, cell_range(cells))
            if (sums := self._by_axes(x, ints(cells.strides), MOST_GROWTH * max(x.count, high - low))) is not None:
                return _between_zeros(sums, 0, low, int(self.length))
        return scatter_add(x, ReadCells(cells)(Iota((self.length,), INT64)()), self.length)

    @staticmethod
    def _by_axes(x: Tensor, strides: Ints, most: int) -> Tensor | None:
        """From the axis of the least stride outwards. None if the gaps would make more than ``most`` elements."""
        starts = tuple(size - 1 if stride < 0 else 0 for size, stride in zip(x.dims, strides, strict=True))
        x = Slice(starts, tuple(-1 if stride < 0 else 1 for stride in strides), x.shape)(x)
        x = sum_over(x, [axis for axis, stride in enumerate(strides) if not stride])
        order = sorted(range(x.ndim), key=lambda axis: -abs(strides[axis]))
        counts, x, length = x.dims, transpose(x, order), 1
        for axis in (axis for axis in reversed(order) if counts[axis] > 1):
            x = _overlap_add(reshape(x, (x.count // (counts[axis] * length), counts[axis], length)), abs(strides[axis]))
            length = x.dims[1]
            if x.count > most:
                return None
        return reshape(x, (length,))

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
        return (ReadCells(self.cells)(gy),)


def add_into_cells(x: Tensor, cells: Cells, length: Dim) -> Tensor:
    return AddIntoCells(cells, length)(x)


@dataclass(frozen=True)
class AsStrided(Op):
    """Reads ``result`` from the cells behind ``base``. x covers ``operand``, and matters only to the gradient."""

    kind = Kind.COMPOSITE
    result: Cells
    operand: Cells
    declared: Cells | None  # The view of an input whose base is unseen.

    def _length(self, shape: Shape) -> Dim:
        if self.declared is None or product(shape) == 0:
            return product(shape)
        return larger(cell_range(self.declared)[1] + 1, 0)

    def infer(self, x: Tensor, base: Tensor) -> Spec:
        _check_cells(self.result, self._length(base.shape))
        return Spec(self.result.shape, x.dtype)

    def expand(self, x: Tensor, base: Tensor) -> Tensor:
        row = reshape(base, (base.size,))
        if self.declared is not None and base.size != 0:
            length = self._length(base.shape)
            if not is_static((length, *base.shape)):
                raise ShapeError(f"as_strided: the declared input {base.name!r} needs its named sizes bound")
            covered = ReadCells(self.declared).reference(np.arange(int(length)))
            cells, first = np.unique(covered, return_index=True)
            source = np.full(int(length), -1, INT64)
            source[cells] = first
            row = where(constant(source >= 0), Take()(row, constant(np.maximum(source, 0))), 0)
        return ReadCells(self.result)(row)

    def gradient(self, gy: Tensor, y: Tensor, x: Tensor, base: Tensor) -> tuple[Tensor, Tensor | None]:
        length = self._length(base.shape)
        sums = add_into_cells(widen(gy), self.result, length)
        if x is base and self.declared is None:
            return cast(reshape(sums, x.shape), x.dtype), None

        def crowd(cells: Cells) -> Tensor:
            return add_into_cells(full(cells.shape, 1, sums.dtype), cells, length)

        def share(totals: Tensor, cells: Cells) -> Tensor:
            return cast(ReadCells(cells)(totals / apply("maximum", crowd(cells), 1)), x.dtype)

        if x is base:
            return share(sums, self.operand), None
        uncovered = where(crowd(self.operand) > 0, 0, sums)
        rest = share(uncovered, self.declared) if self.declared else cast(reshape(uncovered, base.shape), x.dtype)
        return share(sums, self.operand), rest
