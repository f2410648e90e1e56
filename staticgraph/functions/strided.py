"""Logical views, and the function that addresses the storage behind them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from staticgraph.errors import ShapeError
from staticgraph.functions.checks import Operand
from staticgraph.ir.sizes import as_dim, as_shape, row_major
from staticgraph.ir.tensor import Cells, Tensor
from staticgraph.ops.leaves import Input, as_tensor
from staticgraph.ops.shaping import View
from staticgraph.ops.strided import AsStrided

__all__ = ["as_strided"]


def _declared(x: Tensor) -> Cells | None:
    return x.op.declared if isinstance(x.op, Input) else None


def cells_of(x: Tensor) -> Cells:
    """Where the elements of ``x`` lie in its base."""
    if isinstance(x.op, AsStrided):
        return x.op.result
    seen_as = x.op.seen_as if isinstance(x.op, View) else _declared(x)
    return seen_as or Cells(x.shape, row_major(x.shape), 0)


def _base_of(x: Tensor) -> Tensor:
    while isinstance(x.op, View) and x.op.seen_as is not None:
        x = x.inputs[0]
    return x.inputs[1] if isinstance(x.op, AsStrided) else x


def as_strided(x: Operand, shape: Iterable[Any], strides: Iterable[Any], storage_offset: Any = None) -> Tensor:
    """``y[i] = base[storage_offset + sum(i * strides)]`` in ``shape``, where ``base`` is the row of cells behind x.

    Strides and the offset count elements. The offset counts from the start of the base, and defaults to that of x.

    Strides may be zero or negative, and none of this depends on the layout in memory. Basic indexing, ``transpose``,
    ``broadcast_to``, ``as_strided``, and ``reshape`` of a row-major view keep their operand's base. Everything else
    starts a new base, in row-major order. ``sg.input(..., strides=, storage_offset=)`` declares a view of an unseen
    base, whose other cells read as 0.

    The gradient is summed in each cell, and then shared evenly among the elements of x in that cell. The sum in a cell
    that x does not cover goes to the tensor that started the base.

    >>> run(F.as_strided(np.arange(4), (3, 2), (1, 1)))
    [[0, 1], [1, 2], [2, 3]]
    """
    x = as_tensor(x, "as_strided")
    base, cells = _base_of(x), cells_of(x)
    sizes, steps = as_shape(shape, "as_strided"), as_shape(strides, "as_strided")
    if len(sizes) != len(steps):
        raise ShapeError(f"as_strided: got shape {sizes} and strides {steps}, expected one stride for each size")
    offset = cells.offset if storage_offset is None else as_dim(storage_offset, "as_strided")
    return AsStrided(Cells(sizes, steps, offset), cells, _declared(base))(x, base)
