"""Values that are held as bytes, with a scale and a zero point.

They need no operator of their own: ``(cast(x) - zero) * scale`` is one, whether a file, a user or a pass wrote it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection
from typing import NamedTuple

from staticgraph.ir.dtypes import FLOAT32, INT8, UINT8
from staticgraph.ir.tensor import Tensor
from staticgraph.ops.broadcast import broadcast
from staticgraph.ops.cast import Cast, cast
from staticgraph.ops.elementwise import apply, is_function
from staticgraph.ops.recurrence import Accumulate
from staticgraph.ops.reductions import Max
from staticgraph.ops.shaping import Ints, move_axis, reshape
from staticgraph.ops.slicing import Slice, narrow, pad
from staticgraph.ops.widening import is_widened, scales_of, view_strides, views_first

BYTES = (INT8, UINT8)
LEAST_MAGNITUDE = 1e-30  # So that a scale has an inverse.
RUNS = (128, 112, 96, 80, 64)  # With 256 channels to a scale, a language model's outliers cost three times the loss.


class Quantized(NamedTuple):
    """The scale and the zero point are float32, and have length 1 on the axes along which they are the same."""

    values: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None

    def dequantized(self) -> Tensor:
        x = cast(self.values, FLOAT32)
        x = x if self.zero is None else x - self.zero
        return x if self.scale is None else x * self.scale


def varying_axes(setting: Tensor | None) -> set[int]:
    return set() if setting is None else {axis for axis, size in enumerate(setting.shape) if size != 1}


def _unrepeated(x: Tensor) -> Tensor:
    strides = view_strides(x) or (1,) * x.ndim
    shape = tuple(size if stride else 1 for size, stride in zip(x.shape, strides, strict=True))
    return x if shape == x.shape else Slice((0,) * x.ndim, (1,) * x.ndim, shape)(x)


def as_quantized(x: Tensor) -> Quantized | None:
    if x.dtype != FLOAT32 or not is_widened(x):
        return None
    x, scales, zero = views_first(x), list[Tensor](), None
    while is_function(x, "multiply") and len(own := scales_of(x)) == 1:
        scales.append(_unrepeated(own[0]))
        x = x.inputs[x.inputs[0] is own[0]]
    if is_function(x, "subtract") and scales_of(x) == [x.inputs[1]]:
        x, zero = x.inputs[0], _unrepeated(x.inputs[1])
    if not isinstance(x.op, Cast) or x.inputs[0].dtype not in BYTES:
        return None
    return Quantized(x.inputs[0], functools.reduce(operator.mul, scales) if scales else None, zero)


def _rounded_filters(w: Tensor) -> Tensor:
    """Each tap passes its error on to the next. Neighbouring pixels are alike, so the errors then cancel."""
    taps = reshape(w, (*w.dims[:2], math.prod(w.dims[2:])))
    nearest = apply("rint", taps)
    rest = taps - nearest
    so_far = Accumulate("add", 2)(rest)
    whole = nearest + (apply("rint", so_far) - apply("rint", so_far - rest))
    return reshape(apply("minimum", apply("maximum", whole, -127), 127), w.shape)


def quantize(x: Tensor, scaled_axes: Collection[int], is_filter: bool = False) -> Quantized:
    """To int8, with a scale for each place along these axes. What shares a scale with an infinity is NaN."""
    others: Ints = tuple(axis for axis in range(x.ndim) if axis not in scaled_axes)
    scale = apply("maximum", Max(others)(abs(x)), LEAST_MAGNITUDE) * (1 / 127)
    steps = x / broadcast(scale, x.shape)
    has_taps = is_filter and math.prod(x.dims[2:]) > 1
    return Quantized(cast(_rounded_filters(steps) if has_taps else apply("rint", steps), INT8), scale)


def run_length(channels: int) -> int:
    """How many neighbouring channels of an activation share a scale."""
    return -(-channels // 4) * 4 if channels <= RUNS[0] else min(RUNS, key=lambda run: -channels % run)


def rounded_in_runs(x: Tensor, axis: int) -> Tensor:
    """An activation as an integer product sees it."""
    last = move_axis(x, axis, x.ndim - 1)
    *rows, channels = last.dims
    run = run_length(channels)
    runs = -(-channels // run)
    padded = reshape(pad(last, (0,) * x.ndim, (*rows, runs * run)), (*rows, runs, run))
    rounded = reshape(quantize(padded, range(x.ndim)).dequantized(), (*rows, runs * run))
    return move_axis(narrow(rounded, x.ndim - 1, 0, channels), x.ndim - 1, axis)
