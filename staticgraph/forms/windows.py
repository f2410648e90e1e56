"""Sliding windows with any padding, and the convolutions over them.

A ``Window`` that is given to a form may have padding that follows a named size, which no operator takes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, cast

from staticgraph.ir.sizes import Dim, Shape, at_most, below, is_static, larger, smaller
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.convolution import Convolution, Deconvolution
from staticgraph.ops.shaping import Ints
from staticgraph.ops.slicing import Slice, pad
from staticgraph.ops.window import Window, output_size

# What becomes of a last window that reaches beyond the padding. "floor" drops it, and "cover_all" keeps it. "ceil"
# keeps it unless it would start behind the input.
Rounding = Literal["floor", "cover_all", "ceil"]


def sliding(
    size: Shape, kernel: Ints, stride: Ints, before: Shape, after: Shape, dilate: Ints, rounding: Rounding = "floor"
) -> Window:
    out = []
    for length, taps, step, first, last, gap in zip(size, kernel, stride, before, after, dilate, strict=True):
        count = output_size(length + first + last, taps, step, 0, gap, rounding != "floor")
        if rounding == "ceil" and not at_most(last + step, (taps - 1) * gap + 1):
            starts_inside = (length + first - 1) // step + 1
            count = larger(smaller(count, starts_inside), count - 1)
        out.append(count)
    return Window(size, kernel, stride, cast(Ints, before), cast(Ints, after), dilate, tuple(out))


def reach(out: Shape, kernel: Shape, stride: Ints, dilate: Ints) -> Shape:
    """How many elements, padding included, so many windows span on each axis."""
    each = zip(out, kernel, stride, dilate, strict=True)
    return tuple((count - 1) * step + (taps - 1) * gap + 1 for count, taps, step, gap in each)


def padded_size(window: Window) -> Shape:
    return tuple(map(sum, zip(window.size, window.pad, window.pad_end, strict=True)))


def without_padding(window: Window, size: Shape) -> Window:
    return replace(window, size=size, pad=(0,) * window.ndim, pad_end=(0,) * window.ndim)


def with_fixed_padding(x: Tensor, window: Window, fill: float = 0) -> tuple[Tensor, Window]:
    """The same windows as an operator takes them: padding that follows a named size is written into x."""
    if is_static(window.pad + window.pad_end):
        return x, window
    size = padded_size(window)
    return pad(x, (0, 0, *window.pad), x.shape[:2] + size, fill), without_padding(window, size)


def convolution(x: Tensor, w: Tensor, window: Window, groups: int) -> Tensor:
    x, window = with_fixed_padding(x, window)
    return Convolution(window, groups)(x, w)


def transposed_convolution(x: Tensor, w: Tensor, window: Window, groups: int) -> Tensor:
    """From ``window.out`` to ``window.size``, which may go on beyond the last window by any number of zeros."""
    spans = reach(window.out, window.kernel, window.stride, window.dilate)
    each = zip(padded_size(window), spans, window.stride, strict=True)
    has_room_for_more = any(below(span + step - 1, length) for length, span, step in each)
    if is_static(window.pad + window.pad_end) and not has_room_for_more:
        return Deconvolution(window, groups, strict=True)(x, w)
    # No convolution has this geometry, so the result without padding is extended and cropped.
    y = Deconvolution(without_padding(window, spans), groups, strict=True)(x, w)
    ends: list[Dim] = [first + length for first, length in zip(window.pad, window.size, strict=True)]
    extended = pad(y, (0,) * y.ndim, (*y.shape[:2], *map(larger, spans, ends)))
    return Slice((0, 0, *window.pad), (1,) * y.ndim, y.shape[:2] + window.size)(extended)
