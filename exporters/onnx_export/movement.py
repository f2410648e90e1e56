"""Operators that count, or that only move elements."""

from __future__ import annotations

from staticgraph.exporters.onnx_export.builder import END, Value
from staticgraph.exporters.onnx_export.reductions import may_drift
from staticgraph.exporters.onnx_export.translator import Rules, Translator
from staticgraph.ir.dtypes import FLOAT64, INT32, INT64, is_float
from staticgraph.ir.sizes import Dim, Shape, below, is_static, larger, product
from staticgraph.ir.tensor import Cells, Tensor
from staticgraph.ops.broadcast import full
from staticgraph.ops.elementwise import apply, where
from staticgraph.ops.indexing import Put, ScatterAdd, Take
from staticgraph.ops.leaves import Constant, Iota, SizeValue, as_tensor, positions
from staticgraph.ops.shaping import Reshape, Transpose, resized
from staticgraph.ops.slicing import Concat, Pad, Slice
from staticgraph.ops.strided import AsStrided, ReadCells, cell_range

BACKWARDS = (-1, -END, -1)


def gather_or_fill(onnx: Translator, x: Value, ndim: int, axis: int, index: Value, fill: Value) -> Value:
    """An index one past the end reads ``fill``."""
    zeros = (0,) * ndim
    return onnx.op("Gather", onnx.pad(x, zeros, resized(zeros, axis, 1), fill), index, axis=axis)


def scatter_add(onnx: Translator, x: Value, shape: Shape, axis: int, index: Value, length: Dim) -> Value:
    """Adds x, seen as ``shape``, into ``length`` places along ``axis``, in row-major order.

    onnxruntime's ScatterND would need no index for each element, but its threads race where indices repeat.
    """
    along = onnx.reshape(index, resized((1,) * len(shape), axis, shape[axis]))
    result = resized(shape, axis, length)
    zeros = onnx.expand(onnx.constant(0, x.dtype), result)
    operands = zeros, onnx.expand(along, shape), onnx.reshape(x, shape)
    return onnx.op("ScatterElements", *operands, axis=axis, reduction="add")._replace(shape=result)


def _scatter_rows(onnx: Translator, node: Tensor, op: ScatterAdd, x: Tensor, index: Tensor) -> Value:
    rows = onnx.cast(onnx.value(x), FLOAT64) if is_float(x.dtype) and may_drift(index.size) else onnx.value(x)
    return onnx.cast(scatter_add(onnx, rows, (index.size, *node.shape[1:]), 0, onnx.value(index), op.rows), x.dtype)


def _put(onnx: Translator, node: Tensor, op: Put, x: Tensor, index: Tensor, values: Tensor) -> Value:
    along = onnx.reshape(onnx.value(index), resized((1,) * x.ndim, op.axis, index.size))
    return onnx.op("ScatterElements", onnx.value(x), onnx.expand(along, values.shape), onnx.value(values), axis=op.axis)


def _iota(onnx: Translator, node: Tensor, op: Iota) -> Value:
    dtype = INT32 if op.dtype == INT32 else INT64
    row = onnx.op("Range", *(onnx.scalar(bound, dtype) for bound in (0, node.size, 1)))._replace(shape=(node.size,))
    return onnx.reshape(onnx.cast(row, op.dtype), op.shape)


def _slice(onnx: Translator, node: Tensor, op: Slice, x: Tensor) -> Value:
    spans: dict[int, tuple[Dim, Dim, int]] = {}
    flips: dict[int, tuple[Dim, Dim, int]] = {}
    for axis, (start, step, count, size) in enumerate(zip(op.starts, op.steps, op.shape, x.shape, strict=True)):
        if step < 0:  # ONNX would take an end below zero to count from the back, so go forwards, then flip.
            start, step, flips[axis] = start + step * (count - 1), -step, BACKWARDS
        if (start, step, count) != (0, 1, size):
            end = start + step * count
            # Counting from the back spares reading a named size.
            first = start - size if not isinstance(start, int) and below(start, size) else start
            spans[axis] = first, END if end == size else end, step
    return onnx.slice(onnx.slice(onnx.value(x), spans), flips)


def _pad(onnx: Translator, node: Tensor, op: Pad, x: Tensor, fill: Tensor) -> Value:
    y, filler = onnx.value(x), onnx.value(fill)
    before: list[Dim] = []
    after: list[Dim] = []
    for axis, (start, step, count, size) in enumerate(zip(op.starts, op.steps, x.shape, op.shape, strict=True)):
        if step != 1:
            distance = Iota((size,), INT64)() - start
            source = apply("floor_divide", distance, step)
            hit = apply("equal", source * step, distance) & (source >= 0) & (source < count)
            y = gather_or_fill(onnx, y, x.ndim, axis, onnx.value(where(hit, source, count)), filler)
        before.append(start if step == 1 else 0)
        after.append(size - start - count if step == 1 else 0)
    return onnx.pad(y, before, after, filler)


def _cell_numbers(cells: Cells) -> Tensor:
    number = as_tensor(cells.offset, "as_strided", INT64)
    for axis, stride in enumerate(cells.strides):
        number = number + positions(cells.shape, axis) * stride
    return number


def _as_strided(onnx: Translator, node: Tensor, op: AsStrided, x: Tensor, base: Tensor) -> Value | Tensor:
    if op.declared is None or is_static((*base.shape, *op.declared.strides, op.declared.offset)):
        return op.expand(x, base)
    # Each cell takes the first element of the declared input that lies in it, or else zero.
    length, count = larger(cell_range(op.declared)[1] + 1, 0), product(base.shape)
    unset = onnx.value(full((length,), 0, INT64) + count)
    cells, elements = onnx.reshape(onnx.value(_cell_numbers(op.declared)), (count,)), Iota((count,), INT64)()
    source = onnx.op("ScatterElements", unset, cells, onnx.value(elements), reduction="min")
    index = onnx.op("Gather", source, onnx.value(_cell_numbers(op.result)))
    return gather_or_fill(onnx, onnx.reshape(onnx.value(base), (count,)), 1, 0, index, onnx.constant(0, x.dtype))


RULES: Rules = {
    Constant: lambda onnx, node, op: onnx.constant(op.reference(), op.dtype),
    SizeValue: lambda onnx, node, op: onnx.scalar(op.size, op.dtype),
    Iota: _iota,
    Reshape: lambda onnx, node, op, x: onnx.reshape(onnx.value(x), op.shape),
    Transpose: lambda onnx, node, op, x: onnx.transpose(onnx.value(x), op.axes),
    Concat: lambda onnx, node, op, *xs: onnx.op("Concat", *map(onnx.value, xs), axis=op.axis),
    Slice: _slice,
    Pad: _pad,
    Take: lambda onnx, node, op, x, index: onnx.op("Gather", onnx.value(x), onnx.value(index)),
    Put: _put,
    ScatterAdd: _scatter_rows,
    ReadCells: lambda onnx, node, op, row: Take()(row, _cell_numbers(op.cells)),
    AsStrided: _as_strided,
}
