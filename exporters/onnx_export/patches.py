"""Sliding windows of any rank and dtype, as reads and sums through a table of indices."""

from __future__ import annotations

from typing import Any

from staticgraph.exporters.onnx_export.builder import Value
from staticgraph.exporters.onnx_export.movement import gather_or_fill, scatter_add
from staticgraph.exporters.onnx_export.translator import Rules, Translator
from staticgraph.ir.sizes import Dim, below, is_static, product, row_major
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.cast import cast, widen
from staticgraph.ops.elementwise import where
from staticgraph.ops.leaves import positions
from staticgraph.ops.patches import Col2im, Fold, Im2col, Unfold
from staticgraph.ops.shaping import Ints
from staticgraph.ops.window import Window, output_size


def is_fixed(window: Window) -> bool:
    """Whether attributes can describe the window."""
    return is_static(window.kernel + window.stride)


def overhangs(window: Window) -> list[Dim]:
    """How far the last window reaches past the end of each axis."""
    each = zip(window.size, window.kernel, window.stride, window.pad, window.dilate, window.out, strict=True)
    return [(out - 1) * stride + (k - 1) * dilate + 1 - pad - size for size, k, stride, pad, dilate, out in each]


def end_pads(window: Window) -> tuple[Ints, dict[int, tuple[Dim, Dim, int]]]:
    """Fixed padding for the far ends that yields every position, and the slices that drop any beyond them."""
    pads: list[int] = []
    surplus: dict[int, tuple[Dim, Dim, int]] = {}
    for axis, overhang in enumerate(overhangs(window)):
        stride, end, out = window.stride[axis], window.pad_end[axis], window.out[axis]
        options = (window.size[axis], window.kernel[axis], stride, window.pad[axis] + end, window.dilate[axis])
        if out == output_size(*options, False):
            pads.append(end)
        elif isinstance(overhang, int):
            pads.append(max(overhang, 0))
        else:
            pads.append(end + stride - 1)  # Rounding down after this much more is rounding up: cover_all.
            if out != output_size(*options, True):
                surplus[axis + 2] = (0, out, 1)
    return tuple(pads), surplus


def geometry(window: Window, ends: Ints) -> dict[str, Any]:
    """The attributes that ONNX's window operators share."""
    dilations = {"dilations": window.dilate} if max(window.dilate) > 1 else {}
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": window.pad + ends, **dilations}


def reads_padding(window: Window) -> bool:
    pads, _ = end_pads(window)
    return any(window.pad) or any(pad and not below(over, 1) for pad, over in zip(pads, overhangs(window), strict=True))


def cell_table(window: Window) -> Tensor:
    """For ``(kernel..., out...)``, the row-major number of the element read. Padding is one past the last."""
    shape, ndim = window.kernel + window.out, window.ndim
    places = [
        positions(shape, axis) * window.dilate[axis]
        + (positions(shape, ndim + axis) * window.stride[axis] - window.pad[axis])
        for axis in range(ndim)
    ]
    first, *others = (place * stride for place, stride in zip(places, row_major(window.size), strict=True))
    table = sum(others, first)
    for place, size in zip(places, window.size, strict=True) if reads_padding(window) else ():
        table = where((place >= 0) & (place < size), table, product(window.size))
    return table


def _read(onnx: Translator, window: Window, lead: int, x: Tensor, fill: float | None) -> Value:
    shape = (*x.shape[:lead], product(window.size), *x.shape[lead + window.ndim :])
    cells, table = onnx.reshape(onnx.value(x), shape), onnx.value(cell_table(window))
    if fill is None or not reads_padding(window):
        return onnx.op("Gather", cells, table, axis=lead)
    return gather_or_fill(onnx, cells, len(shape), lead, table, onnx.constant(fill, x.dtype))


def _add(onnx: Translator, node: Tensor, window: Window, lead: int, col: Tensor) -> Value:
    shape = (*col.shape[:lead], window.taps * product(window.out), *col.shape[lead + 2 * window.ndim :])
    count, spare = product(window.size), int(reads_padding(window))
    sums = scatter_add(onnx, onnx.value(col), shape, lead, onnx.value(cell_table(window)), count + spare)
    return onnx.reshape(onnx.slice(sums, {lead: (0, -1, 1)} if spare else {}), node.shape)


def _col2im(onnx: Translator, node: Tensor, op: Col2im, col: Tensor) -> Value | Tensor:
    wide = widen(col)
    return _add(onnx, node, op.window, 2, col) if wide is col else cast(op(wide), col.dtype)


RULES: Rules = {
    Unfold: lambda onnx, node, op, x: _read(onnx, op.window, op.lead, x, None),
    Im2col: lambda onnx, node, op, x: _read(onnx, op.window, 2, x, float(op.fill)),
    Fold: lambda onnx, node, op, col: _add(onnx, node, op.window, op.lead, col),
    Col2im: _col2im,
}
